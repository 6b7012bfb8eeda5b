"""The public class for text generation."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from wavo.arguments import whole_number
from wavo.engine.loaded_model import LoadedModel, checked_threads
from wavo.engine.request import Request, Wakeups
from wavo.engine.runners.autoregressive import AutoregressiveRunner, Network
from wavo.errors import UsageError, warn
from wavo.formats.model_file import ModelFile
from wavo.graph.ops import UNLIMITED
from wavo.graph.weights import Bytes, Floats
from wavo.hub.resolve import open_text_model
from wavo.models import load_text_model
from wavo.text.completion import Completion, FinishReason, GenerationOptions
from wavo.text.detokenizer import ChannelDetokenizer, Detokenizer
from wavo.tokens.chat import ChatTemplate, Messages, PromptLimit
from wavo.tokens.tokenizer import Tokenizer

_MOST_UNREAD = 64  # tokens that a completion may run ahead of its reader


@dataclass(frozen=True, kw_only=True)
class Generation:
    text: str
    tokens: list[int]  # without the end token
    finish_reason: FinishReason  # "stop" at an end token or a stop string, "length" at max_tokens
    reasoning: str = ""  # if the model keeps it apart from its answer


class LanguageModel(LoadedModel):
    """A text model on a device. Any number of threads may share it."""

    def __init__(
        self, file: ModelFile, device: str | int, context_length: int | None, threads: int | None = None
    ) -> None:
        """Not public: use `load`."""
        decoder = load_text_model(file)
        limit = decoder.max_positions
        if context_length is not None:
            limit = whole_number("context_length", context_length, 2, limit)
        self._context_length = limit
        self._vocabulary_size = decoder.vocabulary_size
        self._tokenizer = Tokenizer(file)
        self._tokenizer.prepare_encoding()
        self._limit = PromptLimit(self._tokenizer, self._context_length)
        self._template = ChatTemplate(self._tokenizer, file.name)
        network = Network(decoder, tuple(sorted(self._tokenizer.ends)))
        super().__init__(file, functools.partial(AutoregressiveRunner, network), device, threads)

    @classmethod
    def load(
        cls,
        path_or_name: str | os.PathLike[str] | None = None,
        device: str | int = "auto",
        context_length: int | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        mlock: bool = False,
        *,
        threads: int | None = None,
    ) -> Self:
        """Loads a GGUF file, a llama2.c checkpoint with its `tokenizer`, a GPT-2 snapshot, or a Hugging Face one."""
        threads = checked_threads(threads)
        file = open_text_model(path_or_name, tokenizer)
        model = cls(file, device, context_length, threads)
        if mlock:  # lock the memory that is really read: the back end's copies of the weights, or else the file
            copies = model._scheduler.placement.backend.copied_weights()
            _lock_in_memory(file.name, copies or [tensor.data for tensor in file.tensors.values()])
        return model

    @property
    def context_length(self) -> int:
        return self._context_length

    @property
    def max_prompt_characters(self) -> int:
        """The length above which no prompt can fit the context, so that a caller need read no more of one."""
        return self._limit.characters

    def complete(
        self,
        prompt_or_messages: str | Messages,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Completion:
        """Continues a prompt, or replies to messages, in whole characters as they come."""
        options = GenerationOptions(max_tokens, temperature, top_k, top_p, seed, stop)
        if isinstance(prompt_or_messages, str):
            return self._continue(prompt_or_messages, options)
        return self._reply(prompt_or_messages, options)

    def generate(
        self,
        prompt: str,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Generation:
        """Continues the prompt until the model ends its text. A temperature of 0 is greedy."""
        return _run_to_end(self._continue(prompt, GenerationOptions(max_tokens, temperature, top_k, top_p, seed, stop)))

    def generate_stream(
        self,
        prompt: str,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Iterator[str]:
        """As `generate`, but yields the text as it comes, in whole characters."""
        return self._continue(prompt, GenerationOptions(max_tokens, temperature, top_k, top_p, seed, stop))

    def chat(
        self,
        messages: Messages,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Generation:
        """The assistant's reply to [{"role": ..., "content": ...}, ...]. Earlier turns stay in the KV cache."""
        return _run_to_end(self._reply(messages, GenerationOptions(max_tokens, temperature, top_k, top_p, seed, stop)))

    def tokenize(self, prompt: str) -> list[int]:
        """The prompt tokens that `generate` would use: BOS if the model wants it, and control tokens parsed."""
        self._scheduler.require_open()
        if not isinstance(prompt, str):
            raise UsageError(f"the prompt must be a string, not {type(prompt).__name__}")
        return self._tokenizer.encode(prompt)

    def logits(self, token_ids: Sequence[int] | np.typing.NDArray[np.integer]) -> Floats:
        """The logits at the last position."""
        if not isinstance(token_ids, Sequence | np.ndarray):
            raise UsageError(f"token_ids must be a list of integers, not {type(token_ids).__name__}")
        self._limit.check_count(len(token_ids))
        tokens = [whole_number("a token id", token, 0, self._vocabulary_size - 1) for token in token_ids]
        request = Request(prompt=tokens, output="logits", owner=self)
        state = self._scheduler.submit(request, Wakeups())
        try:
            while not state.is_done:
                self._scheduler.wait(state.wakeups)
        finally:
            self._scheduler.cancel(state)
        if state.error:
            raise state.error
        assert state.decoded
        return state.decoded.logits

    def close(self) -> None:
        self._template.close()
        super().close()

    def _continue(self, prompt: str, options: GenerationOptions) -> Completion:
        if isinstance(prompt, str):  # `tokenize` refuses anything else
            self._limit.check_text(prompt, self.tokenize)
        tokens = self.tokenize(prompt) or ([] if self._tokenizer.bos is None else [self._tokenizer.bos])
        begins_text = not any(map(self._tokenizer.bytes_of, tokens))  # the prompt has no text, as with only BOS
        return self._completion(tokens, options, Detokenizer(self._tokenizer, options.stop, begins_text))

    def _reply(self, messages: Messages, options: GenerationOptions) -> Completion:
        self._scheduler.require_open()
        prompt = self._template.tokens(messages, self._limit)
        if self._tokenizer.has_channels:  # as in gpt-oss, which writes reasoning and answer in separate channels
            return self._completion(prompt, options, ChannelDetokenizer(self._tokenizer, options.stop))
        return self._completion(prompt, options, Detokenizer(self._tokenizer, options.stop, begins_text=True))

    def _completion(self, prompt: list[int], options: GenerationOptions, detokenizer: Detokenizer) -> Completion:
        self._limit.check_count(len(prompt))
        request = Request(
            prompt=prompt,
            sampling=options.sampling,
            max_tokens=UNLIMITED if options.max_tokens is None else options.max_tokens,
            context=self._context_length,
            most_unread=_MOST_UNREAD,
            owner=self,  # keeps the KV cache for this model's next request
        )
        return Completion(self._scheduler, request, detokenizer)


def _run_to_end(completion: Completion) -> Generation:
    text = "".join(completion)
    assert completion.finish_reason
    return Generation(
        text=text, tokens=completion.tokens, finish_reason=completion.finish_reason, reasoning=completion.reasoning
    )


def _lock_in_memory(name: str, weights: Iterable[Bytes]) -> None:
    """Keeps the weights from being paged out, until their memory is freed."""
    for array in weights:
        address = ctypes.c_void_p(array.ctypes.data)
        size = ctypes.c_size_t(array.nbytes)
        if sys.platform == "win32":
            problem = None if ctypes.windll.kernel32.VirtualLock(address, size) else ctypes.FormatError()
        else:
            failed = ctypes.CDLL(None, use_errno=True).mlock(address, size)
            problem = f"{os.strerror(ctypes.get_errno())}; see `ulimit -l`" if failed else None
        if problem:
            warn(f"{name}: cannot lock the weights in memory ({problem}); going on without")
            return
