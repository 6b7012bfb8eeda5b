"""The loop that every thread runs: it takes tasks from stage after stage, until the run is over.

Threads wait for tasks to be finished, never for each other. A thread that is late, or has lost its core to another
process, holds up only its current task: the other threads steal the rest of its share.
"""

from dataclasses import dataclass

from wavo.backends.native.language.arrays import Bytes, Words
from wavo.backends.native.language.control import Routine, call, loop, repeat_while, when
from wavo.backends.native.language.values import Type, Value, Variable, constant, intrinsic
from wavo.backends.native.language.writer import target

STAGE_FIELDS = ("kernel", "record", "tasks")  # the addresses of the code and its arguments, and the number of tasks
INTERRUPTED = -1  # stored in `progress[0]`, in place of the number of phases
LINE = 16  # 64-bit words between counters, so that no two share a cache line or its neighbour
TICKS = 8  # the offset from a phase's first counter to the word where thread 0 adds up its time, for profiles
_SPINS = 700  # pauses before a waiting thread sleeps: tens of microseconds, which is longer than most waits in a step


@dataclass(frozen=True)
class Driver(Routine):
    def write(
        self,
        stages: Words,  # a row of STAGE_FIELDS for each stage
        stage_count: Value,
        progress: Words,
        interrupt: Words,  # one word, which another thread sets to end the run
        threads: Value,
        sleep: Value,  # the address of a system function that gives up the core for a moment
        sleep_argument: Value,
        thread: Value,  # this thread's number
        scratch: Bytes,
    ) -> None:
        """Runs the phases in order. A phase is one stage of one step.

        `progress` begins with the number of phases, which any thread may lower to end the run. Then each phase has
        counters, LINE words apart: the first counts finished tasks, the others those taken from each thread's share.
        """
        phase = Variable(0)

        def is_running() -> Value:
            with when(interrupt.latest(0).differs(0)):  # copied, so all threads stop even if the word is soon cleared
                progress.update(0, "min", INTERRUPTED)
            return phase < progress.latest(0)

        with repeat_while(is_running):
            stage = stages + phase % stage_count * len(STAGE_FIELDS)
            kernel, record, tasks = (stage[field] for field in range(len(STAGE_FIELDS)))
            counters = progress + (1 + phase * (threads + 1)) * LINE
            finished = Variable(0)
            previous = Variable(-1)  # this thread's last task in the phase, whose data a kernel may reuse
            began = _clock()
            for neighbour in loop(0, threads):
                owner = (thread + neighbour) % threads  # this thread's own share comes first, then it steals
                first, stop = ((tasks * share + threads - 1) // threads for share in (owner, owner + 1))
                taken = counters + (1 + owner) * LINE
                with repeat_while(lambda: (first + taken.latest(0) < stop) & is_running()):  # noqa: B023
                    task = first + taken.update(0, "add", 1)
                    with when(task < stop):  # another thread may have taken the last one since the test above
                        is_last_step = call(kernel, record, task, previous, scratch).differs(0)
                        with when(is_last_step):  # a kernel has asked to end the run after this step
                            progress.update(0, "min", (phase // stage_count + 1) * stage_count)
                        previous.set(task)
                        finished += 1
            with when(finished > 0):
                counters.update(0, "add", finished)

            spins = Variable(0)
            with repeat_while(lambda: (counters.latest(0) < tasks) & is_running()):
                _pause()
                spins += 1
                with when(spins > _SPINS):
                    call(sleep, sleep_argument)
            with when(thread.equals(0)):
                counters[TICKS] += _clock() - began
            phase += 1


def _clock() -> Value:
    return intrinsic("readcyclecounter", Type("i64"))


def _pause() -> None:
    if target().is_x86:
        intrinsic("x86.sse2.pause", None)
    elif target().is_arm:  # Arm's `yield` takes no time, while this barrier takes about as long as x86's pause
        intrinsic("aarch64.isb", None, constant(15, Type("i32")))  # 15 means the whole system, the only option
