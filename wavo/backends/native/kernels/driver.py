"""What every thread runs: takes tasks from stage after stage, until the run is over.

Threads wait for tasks to be finished, never for each other. One that is late, or has lost its core to another
process, holds up nothing but the task that it has in hand: the others take over the rest of its share.
"""

from dataclasses import dataclass

from wavo.backends.native.language.arrays import Bytes, Words
from wavo.backends.native.language.control import Routine, call, loop, repeat_while, when
from wavo.backends.native.language.values import Type, Value, Variable, constant, intrinsic
from wavo.backends.native.language.writer import target

STAGE_FIELDS = ("kernel", "record", "tasks")
INTERRUPTED = -1  # in place of a run's number of turns
LINE = 16  # words between counters, so that no two share a cache line or its neighbour
TICKS = 8  # the word, in a turn's first line, where thread 0 adds up its time for profiles
_SPINS = 700  # tens of microseconds: longer than most waits in a step, and short beside a time slice


@dataclass(frozen=True)
class Driver(Routine):
    def write(
        self,
        stages: Words,
        stage_count: Value,
        progress: Words,
        interrupt: Words,
        threads: Value,
        rest: Value,
        rest_argument: Value,
        thread: Value,
        scratch: Bytes,
    ) -> None:
        """A turn is one stage of one step.

        `progress` begins with the number of turns, which anyone may lower to end the run. Then each turn has a
        line for its finished tasks, and one for the tasks taken from each thread's share.
        """
        turn = Variable(0)

        def goes_on() -> Value:
            with when(interrupt.latest(0).differs(0)):  # ends the run for every thread, even if it is cleared at once
                progress.update(0, "min", INTERRUPTED)
            return turn < progress.latest(0)

        with repeat_while(goes_on):
            stage = stages + turn % stage_count * len(STAGE_FIELDS)
            kernel, record, tasks = (stage[field] for field in range(len(STAGE_FIELDS)))
            counters = progress + (1 + turn * (threads + 1)) * LINE
            finished = Variable(0)
            previous = Variable(-1)
            began = _clock()
            for neighbour in loop(0, threads):
                owner = (thread + neighbour) % threads
                first, stop = ((tasks * share + threads - 1) // threads for share in (owner, owner + 1))
                taken = counters + (1 + owner) * LINE
                with repeat_while(lambda: (first + taken.latest(0) < stop) & goes_on()):  # noqa: B023
                    task = first + taken.update(0, "add", 1)
                    with when(task < stop):
                        with when(call(kernel, record, task, previous, scratch).differs(0)):
                            progress.update(0, "min", (turn // stage_count + 1) * stage_count)
                        previous.set(task)
                        finished += 1
            with when(finished > 0):
                counters.update(0, "add", finished)

            spins = Variable(0)
            with repeat_while(lambda: (counters.latest(0) < tasks) & goes_on()):
                _pause()
                spins += 1
                with when(spins > _SPINS):
                    call(rest, rest_argument)
            with when(thread.equals(0)):
                counters[TICKS] += _clock() - began
            turn += 1


def _clock() -> Value:
    return intrinsic("readcyclecounter", Type("i64"))


def _pause() -> None:
    if target().is_x86:
        intrinsic("x86.sse2.pause", None)
    elif target().is_arm:  # its `yield` takes no time, and this barrier about as long as a pause
        intrinsic("aarch64.isb", None, constant(15, Type("i32")))
