"""Has an old version of wavo write the files of its folder here. It is run once, by hand; see README.md."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import random_models
import soundfile
import tokenizers
import torch
import transformers
from compatibility import hub, inputs
from conftest import ROOT, SAMPLE, VOICE_ASSETS

SIZE = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 32}
ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
WHISPER_MARKS = "endoftext startoftranscript en de translate transcribe startofprev notimestamps"
NORMS = ("norm.weight", "ln_f.weight")
SPEECH = "-m ../tiny.gguf --device cpu"


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZE, **ONE_LAYER, max_position_embeddings=128))


def gpt2():
    size = {"n_embd": 32, "n_inner": 32, "n_layer": 1, "n_head": 2, "n_positions": 64, "vocab_size": 257}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**size, bos_token_id=256, eos_token_id=256))


def moonshine():
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in ONE_LAYER.items()}
    rope = random_models.rope(partial_rotary_factor=0.5)
    config = transformers.MoonshineConfig(**SIZE, **sides, max_position_embeddings=16, rope_parameters=rope)
    return transformers.MoonshineForConditionalGeneration(config)


def streaming():
    config = transformers.MoonshineStreamingConfig(
        encoder_config={"hidden_size": 32, "intermediate_size": 32, "sliding_windows": [[16, 4]], **ONE_LAYER},
        max_position_embeddings=256,
        rope_parameters=random_models.rope(partial_rotary_factor=0.5),
        **SIZE | ONE_LAYER,
    )
    return transformers.MoonshineStreamingForConditionalGeneration(config)


def whisper():
    shape = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in shape.items()}
    tokens = {"decoder_start_token_id": 257, "eos_token_id": 256, "bos_token_id": 256, "pad_token_id": 256}
    size = {"vocab_size": 264, "d_model": 32, "max_source_positions": 100, "max_target_positions": 32}
    config = transformers.WhisperConfig(**size, **sides, **tokens, begin_suppress_tokens=[256])
    return transformers.WhisperForConditionalGeneration(config)


def byte_level(marks):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens([f"<|{mark}|>" for mark in marks.split()])
    return tokenizer


def write_checkpoints(folder):
    pieces = random_models.small_sentencepiece()
    vocabularies = {gpt2: byte_level("endoftext"), whisper: byte_level(WHISPER_MARKS)}
    for make in (llama, gpt2, moonshine, streaming, whisper):
        model = random_models.seeded(make())
        # Left alone it would say one token for ever. Let each token sway the next, and not vote for itself.
        model.get_input_embeddings().weight.data *= 4
        *_, final_norm = (values for name, values in model.named_parameters() if name.endswith(NORMS))
        final_norm.data *= (-1) ** torch.arange(32)
        model.save_pretrained(checkpoint := folder / make.__name__)
        vocabularies.get(make, pieces).save(str(checkpoint / "tokenizer.json"))
        settings = {"add_bos_token": make is llama, "chat_template": inputs.CHAT_TEMPLATE}
        (checkpoint / "tokenizer_config.json").write_text(json.dumps(settings))


def write_recordings(folder):
    speech, rate = soundfile.read(SAMPLE, dtype="int16")
    first, second = np.split(speech, [int(3.7 * rate)])
    shutil.copy(SAMPLE, folder / "talk.wav")
    soundfile.write(folder / "opening.wav", speech[:24000], rate)
    speakers = np.pad(first, (0, len(second))), np.pad(second, (len(first), 0))
    soundfile.write(folder / "call.wav", np.stack(speakers, axis=1), rate)
    (folder / "call.wav").write_bytes((folder / "call.wav").read_bytes()[:-8000])  # for a notice
    (folder / "interviews/ada").mkdir(parents=True)
    for name, samples in (("ada/talk.ogg", first), ("bob.ogg", second), ("silence.ogg", 0 * first)):
        soundfile.write(path := folder / "interviews" / name, samples, rate, "OPUS", compression_level=0.95)
        os.utime(path, (1_700_000_000.25,) * 2)


class OldVersion:
    def __init__(self, python, code, folder, hub_environment):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("WAVO_", "HF_"))}
        places = {"WAVO_CACHE": str(folder / "cache"), "HF_HOME": str(folder / "huggingface")}
        self._env = inherited | places | hub_environment | {"PYTHONPATH": f"{code}{os.pathsep}{ROOT / 'tests'}"}
        self._python, self.folder = python, folder / "written"
        self.folder.mkdir()
        assert self.python("-c", "import wavo; print(wavo.__file__)").startswith(code)

    def python(self, *arguments):
        return subprocess.check_output([self._python, *arguments], cwd=self.folder, env=self._env, text=True)

    def wavo(self, line):
        return self.python("-m", "wavo", *shlex.split(line))

    def record(self, repositories):
        """Using a repository also leaves its conversion in the cache."""
        files = sorted(path.relative_to(self.folder).as_posix() for path in self.folder.glob("models/*"))
        script = """if True:
            import json, sys
            from compatibility import behaviour
            lines = [f"{json.dumps(it)}: {json.dumps(behaviour.of_model(it, '../talk.wav'))}" for it in sys.argv[1:]]
            print("{", ",\\n".join(lines), "}", sep="\\n")
        """
        (self.folder / "expected.json").write_text(self.python("-c", script, *files, *repositories))
        shutil.copytree(self.folder / "../cache/models", self.folder / "cache/models")


def in_every_version(old):
    old.wavo(f"convert {VOICE_ASSETS / 'tiny-en'} -o ../tiny.gguf")
    shutil.copy(old.folder / "../talk.wav", old.folder)
    old.wavo(f"transcribe talk.wav {SPEECH} -f all --word-timestamps -o transcripts")
    (old.folder / "talk.wav").unlink()
    old.wavo(f"listen --input ../opening.wav {SPEECH} --save live.wav --output transcripts/live.json")


def v1(old):
    old.wavo("convert ../llama -o models/llama-f32.gguf --type f32")
    old.wavo("convert ../moonshine -o models/moonshine.gguf")
    old.wavo("convert ../streaming -o models/moonshine-streaming-ja.gguf --language ja")
    old.record(["smollm2-135m", "someone/llama:q8_0", "someone/moonshine-tuned-de"])


def v2(old):
    old.wavo("convert ../gpt2 -o models/gpt2.gguf")
    old.wavo("convert ../whisper -o models/whisper.gguf")
    old.wavo("convert ../streaming -o models/moonshine-streaming.gguf")
    old.record(["someone/llama", "someone/moonshine-tuned-de"])

    old.wavo(f"transcribe ../call.wav {SPEECH} --split-channels -f all --word-timestamps -o transcripts")
    script = """if True:
        import sys, wavo
        listener = wavo.load("../tiny.gguf", "cpu").listen(audio="../talk.wav", partials=False, output=sys.argv[1])
        next(listener)
        listener.close()
    """
    old.python("-c", script, "unfinished/talk.json")
    shutil.copytree(old.folder / "../interviews", old.folder / "interviews")
    old.wavo(f"transcribe interviews {SPEECH} -f json,txt -o archive --skip-existing")


def main(version, python, code):
    with tempfile.TemporaryDirectory() as name:
        write_checkpoints(folder := Path(name))
        write_recordings(folder)
        text, speech = ({path.name: path for path in (folder / kind).iterdir()} for kind in ("llama", "streaming"))
        published = dict.fromkeys(["HuggingFaceTB/SmolLM2-135M-Instruct", "someone/llama"], text)
        with hub.serving(published | {"someone/moonshine-tuned-de": speech}) as environment:
            in_every_version(old := OldVersion(python, code, folder, environment))
            {"v1": v1, "v2": v2}[version](old)
        shutil.copytree(old.folder, Path(__file__).with_name(version))


if __name__ == "__main__":
    main(*sys.argv[1:])
