"""Reads the initializers and nodes of an .ort file, ONNX Runtime's flatbuffer."""

import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wavo.formats.convert.onnx import MAX_DEPTH, MAX_DIMENSIONS, MAX_NAME, Graph, GraphReader
from wavo.formats.model_file import Buffer

MAX_READS = 1 << 19  # numbers read from one file, whose offsets may form a loop; a real model needs a tenth of this
_DTYPES = {1: "<f4", 2: "u1", 3: "i1"}  # by ONNX's number for the tensor type; tensors of other types are skipped

# Field numbers in ONNX Runtime's schema.
_SESSION_MODEL, _MODEL_GRAPH, _GRAPH_INITIALIZERS, _GRAPH_NODES = 1, 7, 0, 2
_NAME, _NODE_INPUTS, _NODE_ATTRIBUTES, _ATTRIBUTE_GRAPH = 0, 8, 10, 7
_TENSOR_DIMENSIONS, _TENSOR_TYPE, _TENSOR_DATA = 2, 3, 4


def parse_ort(data: Buffer, name: str) -> Graph:
    reader = _Reader(data, name)
    graph = Graph()
    if data[4:8] != b"ORTM":
        reader.refuse("not an ONNX Runtime .ort file")
    model = reader.child(reader.follow(0), _SESSION_MODEL)
    reader.read_graph(reader.child(model, _MODEL_GRAPH), graph, depth=0)
    return graph


class _Reader(GraphReader):
    """Reads a flatbuffer. Tables and vectors are given by their positions in the file, and 0 means an absent field."""

    def number(self, layout: str, at: int) -> int:
        self.reads += 1
        if not 0 <= at <= len(self.data) - struct.calcsize(layout) or self.reads > MAX_READS:
            self.refuse("the file is truncated or damaged")
        return int(struct.unpack_from(layout, self.data, at)[0])

    def follow(self, at: int) -> int:
        return at + self.number("<I", at)

    def field(self, table: int, index: int) -> int:
        if not table:
            return 0
        # A table points back to its vtable of 16-bit numbers: the vtable's size, the table's, and each field's offset.
        vtable = table - self.number("<i", table)
        offset = self.number("<H", vtable + 4 + 2 * index) if 4 + 2 * index < self.number("<H", vtable) else 0
        return table + offset if offset else 0

    def child(self, table: int, index: int) -> int:
        at = self.field(table, index)
        return self.follow(at) if at else 0

    def items(self, vector: int, size: int) -> range:
        count = self.number("<I", vector) if vector else 0
        positions = range(vector + 4, vector + 4 + size * count, size)  # items of `size` bytes follow a 4-byte count
        if positions.stop > len(self.data):
            self.refuse("the file is truncated or damaged")
        return positions

    def children(self, table: int, index: int) -> list[int]:
        return [self.follow(at) for at in self.items(self.child(table, index), 4)]

    def text(self, at: int) -> str:
        span = self.items(at, 1)[:MAX_NAME]
        return self.data[span.start : span.stop].decode("utf-8", "replace")

    def read_graph(self, table: int, graph: Graph, depth: int) -> None:
        if depth > MAX_DEPTH:
            self.refuse("its graphs nest too deeply")
        for tensor in self.children(table, _GRAPH_INITIALIZERS):
            at = self.field(tensor, _TENSOR_TYPE)
            if dtype := _DTYPES.get(self.number("<i", at) if at else 0):
                graph.initializers[self.text(self.child(tensor, _NAME))] = self.values(tensor, np.dtype(dtype))
        for node in self.children(table, _GRAPH_NODES):
            inputs = [self.text(at) for at in self.children(node, _NODE_INPUTS)]
            graph.node_inputs[self.text(self.child(node, _NAME))] = inputs
            for attribute in self.children(node, _NODE_ATTRIBUTES):
                if branch := self.child(attribute, _ATTRIBUTE_GRAPH):
                    self.read_graph(branch, graph, depth + 1)

    def values(self, tensor: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        shape = [self.number("<q", at) for at in self.items(self.child(tensor, _TENSOR_DIMENSIONS), 8)]
        span = self.items(self.child(tensor, _TENSOR_DATA), 1)
        is_shape = len(shape) <= MAX_DIMENSIONS and all(0 <= size <= len(self.data) for size in shape)
        if not is_shape or math.prod(shape) * dtype.itemsize != len(span):
            self.refuse("a tensor's shape does not fit its bytes")
        # An empty tensor is left flat, since its other dimensions may multiply to more than NumPy allows.
        return np.frombuffer(self.data, dtype, math.prod(shape), span.start).reshape(shape if span else 0)
