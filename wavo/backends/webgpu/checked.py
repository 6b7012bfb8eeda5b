"""Opens a GPU for a model: checked against known answers, and tuned by what earlier runs measured.

An adapter and its driver are checked when first seen, and each variant (a stage's set of shaders) before it first runs.
"""

import contextlib
import functools
import logging
import os
import zlib
from collections.abc import Mapping, Sequence

import wavo
from wavo.backends.records import Records
from wavo.backends.webgpu import shader
from wavo.backends.webgpu.adapters import Adapter
from wavo.backends.webgpu.backend import WebGpuBackend
from wavo.backends.webgpu.device import Pace
from wavo.backends.webgpu.kernels.launch import Stage
from wavo.backends.webgpu.kernels.tuning import SIZES, Tuning
from wavo.backends.webgpu.rehearsal import computes_correctly
from wavo.backends.webgpu.tuner import Finding, tune
from wavo.errors import DeviceError, DeviceMemoryError, warn
from wavo.fs import cache_folder
from wavo.graph.rows import Rows

VARIANT = "variant "  # the prefix of the keys under which variants' verdicts are recorded
_KNOWN_ANSWERS = {False: "known answers", True: "known answers, portable"}  # verdicts' keys, by `portable`
_PACE = "work limit"  # the key under which the limit on one submission's work is recorded
LONG_JOB_SECONDS = 30.0  # once the GPU has been busy this long, tuning is likely to repay the seconds that it takes

_log = logging.getLogger("wavo")


class CheckedGpu(WebGpuBackend):
    def __init__(self, adapter: Adapter, portable: bool, model: str) -> None:
        """Opens the adapter with any tuning recorded under `model`, a key for the shapes of the model that will run."""
        super().__init__(adapter, portable)
        self.records = records_of(adapter)
        self._model = model
        self._untuned = self.tuning  # the default sizes; unlike `Tuning()`, with the device's optional features
        self.device.pace = Pace(self.records.get(_PACE, float) or 0.0, functools.partial(self.records.set, _PACE))
        chosen = self.records.get(f"tuning {model}", dict)
        self._may_tune = chosen is None and not adapter.is_software
        for name, size in SIZES.items():
            for value in size.candidates:
                if chosen and chosen.get(name) == str(value):
                    self.tuning = self.tuning.with_size(name, value)

    def admit(self, stages: Sequence[Stage], counts: Mapping[Rows, int]) -> None:
        wrong = next((stage for stage in stages if not self._passes([stage], counts[stage.rows])), None)
        if not wrong:
            return
        fault = f"{self.name} computes wrongly ({wrong.label})"
        if self.tuning == Tuning():  # the default tuning has the plainest kernels, so nothing is left to try
            raise DeviceError(f"{fault}; update its driver, then run `wavo doctor`")
        _log.warning("%s; using plainer kernels", fault)
        self.tuning = Tuning()
        self._may_tune = False

    def tune(self) -> list[Finding]:
        """Times the candidate sizes, then uses and records the best."""
        findings = list(tune(self, self._untuned, self._passes))
        tuning = findings[-1].tuning if findings else self._untuned
        self.records.set(f"tuning {self._model}", {name: str(getattr(tuning, name)) for name in SIZES})
        self._may_tune = False
        if tuning != self.tuning:
            self.tuning = tuning
            self.remember_if_slower(None)  # the comparison with the CPU is now out of date
        return findings

    def tune_if_due(self) -> None:
        if self._may_tune and self.device.busy_seconds >= LONG_JOB_SECONDS:
            _log.info("tuning %s, once, which holds up the work for a while", self.name)
            with contextlib.suppress(DeviceMemoryError):  # the job itself may still fit
                self.tune()
            self._may_tune = False

    def remember_if_slower(self, is_slower: bool | None) -> None:
        """Records whether the GPU is slower than the CPU with this model. None is unknown."""
        self.records.set(f"slower {self._model}", is_slower)

    def _passes(self, stages: Sequence[Stage], count: int) -> bool:
        """Whether all variants for up to `count` rows are right. A stage has one for each of its thresholds."""
        return all(self._verdict(stage, rows) for stage in stages for rows in stage.thresholds if rows <= count)

    def _verdict(self, stage: Stage, from_rows: int) -> bool:
        key = VARIANT + " ".join(launch.built.name for launch in stage.launches(from_rows))
        if self.records.get(key, bool) is None:
            self.records.set(key, computes_correctly(self, stage, from_rows))
        return bool(self.records.get(key, bool))


def is_slower_than_cpu(adapter: Adapter, model: str) -> bool:
    return bool(records_of(adapter).get(f"slower {model}", bool))


def open_checked(adapter: Adapter, model: str) -> CheckedGpu:
    """Opens the adapter with its optional features if they compute correctly, else without them."""
    problem = None
    modes = [True] if os.environ.get("WAVO_PORTABLE") else [False, True]  # portable is WebGPU's guaranteed minimum
    for portable in modes:
        quick_check = functools.partial(check, adapter, portable, thorough=False)
        try:
            has_passed = records_of(adapter).passes(_KNOWN_ANSWERS[portable], quick_check)
        except DeviceError as error:  # not remembered: another program may have held the memory, or reset the GPU
            if portable:
                raise
            problem = str(error)
            continue
        if has_passed:
            if problem:
                warn(f"{problem}; using the portable kernels")
            return CheckedGpu(adapter, portable, model)
        problem = f"{adapter} computes wrongly with its optional features"
    raise DeviceError(f"{adapter} failed wavo's known-answer checks; update its driver, then run `wavo doctor`")


def check(adapter: Adapter, portable: bool, thorough: bool) -> list[str]:
    """Runs the known-answer checks, remembers the verdict, and returns the wrong answers."""
    from wavo.backends import known_answers

    with contextlib.closing(WebGpuBackend(adapter, portable)) as backend:
        found = known_answers.failures(backend, known_answers.gpu_checks(thorough))
    records_of(adapter).set(_KNOWN_ANSWERS[portable], not found)
    if thorough:
        records_of(adapter).forget(VARIANT)  # so that each variant is checked again before it next runs
    return found


def records_of(adapter: Adapter) -> Records:
    """Returns the adapter's records. A new driver, wgpu, wavo or shader starts a new file."""
    identity = f"{adapter} {adapter.driver} {adapter.wgpu_version} {wavo.__version__} {shader.version()}"
    return Records(cache_folder() / "gpus" / f"{zlib.crc32(identity.encode()):08x}.json")
