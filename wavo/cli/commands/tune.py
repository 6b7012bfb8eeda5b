"""`wavo tune`: times the variants of a GPU's kernels, and keeps the fastest."""

import argparse
import contextlib
import time
from collections.abc import Iterator

import wavo
from wavo import models
from wavo.backends import hardware_adapter, is_automatic
from wavo.backends.webgpu.checked import CheckedGpu
from wavo.backends.webgpu.tuner import Finding
from wavo.cli import options
from wavo.cli.terminal import console
from wavo.engine.loaded_model import scheduler_of
from wavo.errors import OutputError
from wavo.hub.resolve import open_model


def add_tune_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--model", help="a speech or text model (default: the one that `wavo transcribe` uses)")
    parser.add_argument("--device", default="auto", help="auto (default), gpu, or an index or name from `wavo devices`")
    parser.add_argument("-v", "--verbose", action="store_true", help="report load time and memory")


def run_tune(arguments: argparse.Namespace) -> None:
    is_text = arguments.model and open_model(arguments.model).architecture in models.TEXT
    if is_automatic(arguments.device) and hardware_adapter():
        arguments.device = "gpu"  # even if it is known to be slower than the CPU
    if is_automatic(arguments.device) or arguments.device == "cpu":  # a device that is still automatic has no GPU
        console.output("Nothing to tune: wavo runs on the CPU here, whose kernels are already made for it.\n")
        console.output("`--device` names an adapter from `wavo devices`, a software one too.\n")
        return
    with _warmed_up_model(arguments, bool(is_text)) as model:
        gpu = scheduler_of(model).placement.backend
        began = time.perf_counter()
        assert isinstance(gpu, CheckedGpu)
        console.say_progress(f"wavo: tuning {gpu.name}")
        rows = [_row(finding) for finding in gpu.tune()]
        console.table([("SIZE", "CHOSEN", "TIME, AGAINST THE DEFAULT"), *rows])
        if gpu.records.failure:
            raise OutputError(f"the tuning is not kept: {gpu.records.failure}")
        console.say_progress(f"wavo: tuned in {time.perf_counter() - began:.1f} s")


@contextlib.contextmanager
def _warmed_up_model(arguments: argparse.Namespace, is_text: bool) -> Iterator["wavo.Transcriber | wavo.LanguageModel"]:
    """Loads the model and runs it briefly, which compiles its graphs and measures the GPU's speed."""
    name, device = arguments.model, arguments.device
    if is_text:
        with options.loaded(arguments, lambda: wavo.LanguageModel.load(name, device)) as text_model:
            text_model.generate("Once upon a time", max_tokens=8)
            yield text_model
    else:
        with options.loaded(arguments, lambda: wavo.load(name, device)) as model:
            model.transcribe(options.SAMPLE, single_pass=True)
            yield model


def _row(finding: Finding) -> tuple[str, str, str]:
    """A tunable size's name, its chosen value, and each candidate's relative time. A wrong one failed its check."""
    times = (f"{value}: {ratio:.2f}{' but wrong' * (value in finding.wrong)}" for value, ratio in finding.times.items())
    return finding.name.replace("_", " "), str(getattr(finding.tuning, finding.name)), ", ".join(times)
