"""Converts a client's transcript in a process of its own, which can be ended, and which holds up no live stream."""

import asyncio
import contextlib
import io
import subprocess
import sys
import warnings
from typing import BinaryIO

import wavo

LARGEST_TRANSCRIPT = 32_000_000  # bytes: more than a day of speech, with word times
_REFUSED = 3  # the process's status if the transcript is at fault
_START = """import sys
sys.path[:] = sys.argv[3:]
from wavo.serve.rendering import main
sys.exit(main(*sys.argv[1:3]))"""


async def rendered(file: BinaryIO, output_format: str) -> bytes:
    """Raises a WavoError for a bad transcript. If the task is cancelled, so is the work."""
    data = await asyncio.to_thread(file.read, LARGEST_TRANSCRIPT + 1)
    if len(data) > LARGEST_TRANSCRIPT:
        raise wavo.WavoError(f"a transcript may have at most {LARGEST_TRANSCRIPT // 10**6} MB here")
    command = sys.executable, "-P", "-c", _START, file.name, output_format, *sys.path
    pipes = subprocess.PIPE
    # In a session of its own, a Ctrl-C at the server's terminal does not reach it.
    process = await asyncio.create_subprocess_exec(*command, stdin=pipes, stdout=pipes, start_new_session=True)
    try:
        output, _ = await process.communicate(data)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    if process.returncode == _REFUSED:
        raise wavo.WavoError(output.decode())
    if process.returncode:
        raise RuntimeError(f"the process that formats transcripts ended with status {process.returncode}")
    return output


def main(name: str, output_format: str) -> int:
    file = io.BytesIO(sys.stdin.buffer.read())
    file.name = name
    try:
        with warnings.catch_warnings(action="ignore"):  # they quote the client's text, which is never logged
            wavo.write_transcript(wavo.read_transcript(file), sys.stdout.buffer, output_format)
    except wavo.WavoError as error:
        sys.stdout.buffer.write(str(error).removeprefix(f"{name}: ").encode(errors="replace"))
        return _REFUSED
    return 0
