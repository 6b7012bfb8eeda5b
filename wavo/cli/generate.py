"""wavo generate"""

import argparse

import wavo
from wavo.cli import piped_text, prompting, streams

_NO_PROMPT = "there is no prompt: pass one with -p, or pipe text in"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-p", "--prompt", type=streams.utf8, metavar="TEXT", help="text piped to stdin is added to it")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    prompting.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    is_piped = piped_text.is_present()
    if arguments.prompt is None and not is_piped:
        raise wavo.UsageError(_NO_PROMPT)
    with prompting.load(arguments) as model:
        piped = piped_text.read(model.max_prompt_characters) if is_piped else ""
        if arguments.prompt is None and not piped:  # it was only a line end
            raise wavo.UsageError(_NO_PROMPT)
        prompt = arguments.prompt or ""
        prompt += ("\n" if piped and prompt[-1:].strip() else "") + piped
        messages = [{"role": "user", "content": prompt}]
        completion = prompting.complete(model, messages if arguments.chat else prompt, arguments)
        try:
            prompting.print_completion(completion, arguments.verbose)
        except KeyboardInterrupt:
            prompting.report_speed(completion)
            raise
        prompting.report_speed(completion)
