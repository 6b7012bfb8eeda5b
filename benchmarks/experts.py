"""A random gpt-oss of the 20 B model's width and experts: its memory and speed, beside llama.cpp's if on the PATH."""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import random_gpt_oss
from benchmarks.engines import in_turns
from benchmarks.llama_cpp import NEW_TOKENS, PROMPT_TOKENS, print_its_speed
from wavo import LanguageModel
from wavo.cli.terminal.console import peak_memory


def measure(path: Path) -> None:
    random = np.random.default_rng(0)
    with LanguageModel.load(path, "cpu") as model:
        works = {
            "prompt": lambda: PROMPT_TOKENS * bool(model.logits(random.integers(0, 256, PROMPT_TOKENS)).size),
            "generation": lambda: len(model.generate("Once upon a time", NEW_TOKENS).tokens),
        }
        model.generate("Once upon a time", 1)
        for name, (figures, count) in in_turns(works, rounds=3, seconds=120).items():
            print(f"{name}, wavo: {1000 * count / figures['ms']:.1f} tokens/s")
    print(f"file: {path.stat().st_size / 1e6:.0f} MB; peak memory of wavo's process: {peak_memory()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4, help="the 20 B model has 24")
    layers = parser.parse_args().layers
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "gpt-oss.gguf")
        with ProcessPoolExecutor(1) as apart:  # so that writing it is no part of the peak
            apart.submit(random_gpt_oss.write, path, random_gpt_oss.Shape(layers)).result()
        measure(path)
        print_its_speed(path)


if __name__ == "__main__":
    main()
