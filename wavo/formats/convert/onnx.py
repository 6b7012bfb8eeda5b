"""An ONNX graph's nodes and weights, and the reader of float32 .onnx files, which are protocol buffers."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from wavo.errors import ModelError
from wavo.formats.model_file import Buffer

MAX_DEPTH, MAX_NAME, MAX_DIMENSIONS = 4, 1024, 8  # of nested graphs, of a name in bytes, and of a tensor
MAX_READS = 1 << 19  # numbers read from one file, which could be all tiny fields; a real model needs a tenth of this
_DAMAGED = "the file is truncated or damaged, or is not ONNX"

# Where each field's values lie in the file, by its number.
_Message = defaultdict[int, list[range]]
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types; the last maps each to its size in bytes

# Field numbers and tensor types in ONNX's schema.
_MODEL_GRAPH, _GRAPH_NODES, _GRAPH_INITIALIZERS = 7, 1, 5
_NODE_INPUTS, _NODE_NAME, _NODE_ATTRIBUTES, _ATTRIBUTE_GRAPH = 1, 3, 5, 6
_TENSOR_DIMENSIONS, _TENSOR_TYPE, _TENSOR_FLOATS, _TENSOR_NAME, _TENSOR_BYTES, _TENSOR_EXTERNAL = 1, 2, 4, 8, 9, 13
_FLOAT32, _INDICES_AND_FLAGS = 1, (6, 7, 9)  # the latter are int32, int64 and bool, which hold no weights
_OTHER_TYPES = {2: "quantised", 3: "quantised", 10: "float16", 11: "float64", 16: "bfloat16"}


@dataclass
class Graph:
    """As much of an .onnx or .ort graph as is needed to find its weights. The branches of `If` nodes are merged in."""

    initializers: dict[str, NDArray[Any]] = field(default_factory=dict)
    node_inputs: dict[str, list[str]] = field(default_factory=dict)  # from a node's name to its inputs' names


@dataclass
class GraphReader:
    data: Buffer
    name: str
    reads: int = 0  # numbers read so far; each format has its limit

    def refuse(self, problem: str) -> NoReturn:
        raise ModelError(f"{self.name}: {problem}")


def parse_onnx(data: Buffer, name: str) -> Graph:
    reader = _Reader(data, name)
    graph = Graph()
    spans = reader.message(range(len(data)))[_MODEL_GRAPH]
    if not spans:
        reader.refuse(_DAMAGED)
    for span in spans:
        reader.read_graph(span, graph, depth=0)
    return graph


class _Reader(GraphReader):
    """Reads a protocol buffer. A span is a range of positions in the file."""

    def varint(self, span: range) -> tuple[int, range]:
        """Returns the integer at the start of the span, and the rest of the span."""
        self.reads += 1
        if self.reads > MAX_READS:
            self.refuse("it has far more fields than a model needs")
        value = 0
        for index, at in enumerate(span[:10]):  # each byte gives 7 bits, and its top bit says whether more follow
            value |= (self.data[at] & 0x7F) << 7 * index
            if self.data[at] < 0x80:
                return value, span[index + 1 :]
        return self.refuse(_DAMAGED)

    def message(self, span: range) -> _Message:
        fields: _Message = defaultdict(list)
        while span:
            tag, span = self.varint(span)
            number, encoding = divmod(tag, 8)
            if encoding == _VARINT:
                size = self.varint(span)[1].start - span.start
            elif encoding == _SIZED:
                size, span = self.varint(span)
            elif encoding in _FIXED_SIZES:
                size = _FIXED_SIZES[encoding]
            else:
                self.refuse(_DAMAGED)
            if not number or size > len(span):
                self.refuse(_DAMAGED)
            fields[number].append(span[:size])
            span = span[size:]
        return fields

    def integers(self, spans: list[range]) -> list[int]:
        """Returns a repeated field's integers, whether they are packed or each has a field of its own."""
        values = []
        for span in spans:
            while span:
                value, span = self.varint(span)
                values.append(value)
        return values

    def texts(self, spans: list[range]) -> list[str]:
        return [self.data[span.start : span[:MAX_NAME].stop].decode("utf-8", "replace") for span in spans]

    def text(self, spans: list[range]) -> str:
        """Returns a field's text: the last, if the field is repeated."""
        return "".join(self.texts(spans[-1:]))

    def read_graph(self, span: range, graph: Graph, depth: int) -> None:
        if depth > MAX_DEPTH:
            self.refuse("its graphs nest too deeply")
        fields = self.message(span)
        for tensor in map(self.message, fields[_GRAPH_INITIALIZERS]):
            self.read_initializer(tensor, graph)
        for node in map(self.message, fields[_GRAPH_NODES]):
            graph.node_inputs[self.text(node[_NODE_NAME])] = self.texts(node[_NODE_INPUTS])
            for attribute in map(self.message, node[_NODE_ATTRIBUTES]):
                for branch in attribute[_ATTRIBUTE_GRAPH]:
                    self.read_graph(branch, graph, depth + 1)

    def read_initializer(self, tensor: _Message, graph: Graph) -> None:
        key = self.text(tensor[_TENSOR_NAME])
        kind = [0, *self.integers(tensor[_TENSOR_TYPE])][-1]  # the field's last value, or 0 if it is absent
        if kind in _INDICES_AND_FLAGS:
            return
        if kind != _FLOAT32:
            described = _OTHER_TYPES.get(kind, f"of type {kind}")
            self.refuse(f"tensor {key:.80} is {described}; only float32 exports can be converted")
        if tensor[_TENSOR_EXTERNAL]:
            self.refuse(f"tensor {key:.80} is in an external data file; only whole exports can be converted")
        if key in graph.initializers:
            self.refuse(f"two tensors are named {key:.80}")
        shape = self.integers(tensor[_TENSOR_DIMENSIONS])
        spans = tensor[_TENSOR_BYTES] + tensor[_TENSOR_FLOATS]
        span = spans[0] if spans else range(0)
        if len(spans) > 1 or len(shape) > MAX_DIMENSIONS or 4 * math.prod(shape) != len(span):
            self.refuse(f"tensor {key:.80} has a shape that does not fit its bytes")
        values = np.frombuffer(self.data, "<f4", len(span) // 4, span.start)
        graph.initializers[key] = values.reshape(shape if span else 0)  # an empty tensor's shape may be huge
