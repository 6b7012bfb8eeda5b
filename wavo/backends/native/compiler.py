"""Turns routines into machine code with LLVM, keeps it on disk, and loads it into the process."""

import contextlib
import functools
import hashlib
import os
import threading
from pathlib import Path

import llvmlite
from llvmlite import binding as llvm

from wavo.backends.native import targets
from wavo.backends.native.language.control import Routine
from wavo.backends.native.targets import Target
from wavo.errors import DeviceError, OutputError
from wavo.fs import cache_folder, write_atomically

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # otherwise a child forked during a compilation would inherit a held lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_addresses: dict[tuple[Routine, Target], int] = {}  # code is small, and stays for the life of the process


def host_targets() -> list[Target]:
    """The targets that this processor can run, best first."""
    triple = llvm.get_process_triple()
    is_x86 = triple.startswith("x86_64")  # only x86 targets depend on features, and LLVM may fail to list others'
    features = {name for name, is_present in llvm.get_host_cpu_features().items() if is_present} if is_x86 else set()
    return targets.supported(triple, llvm.get_host_cpu_name(), features)


def address_of(routine: Routine, target: Target) -> int:
    """The address of the routine's machine code. The routine is compiled only if the cache has no intact copy."""
    with _lock:
        if (routine, target) not in _addresses:
            name = f"{type(routine).__name__}_{_digest(f'{routine!r} {target!r}'.encode()).hex()[:16]}"
            path = folder_for(target) / name
            code = _read(path)
            if code is None:
                code = compile_routine(routine, name, target)
                with contextlib.suppress(OutputError):  # a cache that cannot be written only costs time
                    write_atomically(path, _checksum(path, code) + code)
            engine = _engine(target)
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            if not (address := engine.get_function_address(name)):
                raise DeviceError(f"LLVM cannot load the kernel {name}")
            _addresses[routine, target] = address
        return _addresses[routine, target]


def compile_routine(routine: Routine, name: str, target: Target) -> bytes:
    """Returns the routine as an object file."""
    machine = _machine(target)
    with llvm.parse_assembly(routine.module(name, target)) as module:
        module.data_layout = str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()  # puts variables in registers; kernels are already vectorised, and need no other pass
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return bytes(machine.emit_object(module))


def folder_for(target: Target) -> Path:
    """The cache folder for the target's kernels. Its name depends on everything that could change their code."""
    identity = f"{_source_digest()} {target!r} {llvmlite.__version__} {llvm.llvm_version_info}"
    return cache_folder() / "kernels" / f"{target.name}-{_digest(identity.encode()).hex()[:16]}"


@functools.cache
def _source_digest() -> str:
    here = Path(__file__).parent
    sources = sorted([*here.rglob("*.py"), *here.parents[1].glob("graph/*.py")])  # kernels use graph's constants
    return _digest(b"".join(path.read_bytes() for path in sources)).hex()


def _read(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    checksum, code = data[:32], data[32:]  # a SHA-256 digest has 32 bytes
    return code if checksum == _checksum(path, code) else None


def _checksum(path: Path, code: bytes) -> bytes:
    """The digest of the code and its file name, so that no file can pass for another."""
    return _digest(f"{path.parent.name}/{path.name}".encode() + code)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{name}" for name in target.features)
    return llvm.Target.from_triple(target.triple).create_target_machine(features=features, opt=2, jit=True)


@functools.cache
def _engine(target: Target) -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
