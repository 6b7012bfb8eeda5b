"""SmolLM2-135M on the CPU, beside transformers in float32 and, if it is on the PATH, llama.cpp."""

import numpy as np
import torch
import transformers

from benchmarks.engines import in_turns
from benchmarks.llama_cpp import NEW_TOKENS, PROMPT_TOKENS, print_its_speed
from wavo import LanguageModel
from wavo.hub.catalog import CATALOG, DEFAULT_TEXT
from wavo.hub.resolve import locate

STORY = "Once upon a time"


def main() -> None:
    path, random = locate(DEFAULT_TEXT), np.random.default_rng(0)
    ours = LanguageModel.load(path, "cpu")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(CATALOG[DEFAULT_TEXT].repository, dtype=torch.float32)
    start = torch.tensor([ours.tokenize(STORY)])

    def prompt() -> list[int]:
        """A new one each time, since wavo would not read the same one twice."""
        return [int(token) for token in random.integers(100, 49000, PROMPT_TOKENS)]

    works = {
        "prompt, wavo": lambda: len(tokens := prompt()) * bool(ours.logits(tokens).size),
        "prompt, transformers": lambda: (
            len(tokens := prompt()) * bool(theirs(torch.tensor([tokens]), logits_to_keep=1))
        ),
        "generation, wavo": lambda: len(ours.generate(STORY, NEW_TOKENS).tokens),
        "generation, transformers": lambda: (
            theirs.generate(start, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=2).shape[1] - start.shape[1]
        ),
    }
    with torch.inference_mode():
        in_turns(works, rounds=1)
        for name, (figures, count) in in_turns(works, rounds=5, seconds=120).items():
            print(f"{name}: {1000 * count / figures['ms']:.0f} tokens/s", flush=True)
    print_its_speed(path)


if __name__ == "__main__":
    main()
