"""Keeps a model's mapped weights from being paged out."""

import ctypes
import os
import sys

from wavo.errors import warn
from wavo.files.model_file import ModelFile


def pin(file: ModelFile) -> None:
    """The lock ends with the mapping."""
    for tensor in file.tensors.values():
        address, size = ctypes.c_void_p(tensor.data.ctypes.data), ctypes.c_size_t(tensor.data.nbytes)
        if sys.platform == "win32":
            problem = None if ctypes.windll.kernel32.VirtualLock(address, size) else ctypes.FormatError()
        else:
            failed = ctypes.CDLL(None, use_errno=True).mlock(address, size)
            problem = f"{os.strerror(ctypes.get_errno())}; see `ulimit -l`" if failed else None
        if problem:
            warn(f"{file.name}: cannot lock the weights in memory ({problem}); going on without")
            return
