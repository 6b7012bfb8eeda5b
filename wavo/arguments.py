"""Checks of the numbers, times and callbacks that callers pass."""

import inspect
import numbers
import re
from collections.abc import Callable

from wavo.errors import UsageError

_TIME = re.compile(r"\d+(:[0-5]?\d){0,2}(\.\d*)?|\.\d+")  # S, M:S or H:M:S, with any decimals


def whole_number(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = value if isinstance(value, int) else float(value)  # a huge int would not fit a float
        if number % 1 == 0 and number >= low and (high is None or number <= high):
            return int(number)
    span = f"of {low} or more" if high is None else f"from {low} to {high}"
    raise UsageError(f"{name} must be a whole number {span}, not {value!r:.40}")


def real_number(name: str, value: object, low: float, high: float) -> float:
    # `not value <= high` refuses NaN too, which `value > high` would let through.
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or value < low or not value <= high:
        raise UsageError(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.40}")
    return float(value)


def seconds(name: str, value: object) -> float:
    """Returns a time in seconds, from a number or from text such as "90", "1:30" or "1:01:30.5"."""
    if isinstance(value, str) and _TIME.fullmatch(value.strip()):
        return sum(float(field) * 60.0**place for place, field in enumerate(reversed(value.split(":"))))
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) >= 0:
        return float(value)
    raise UsageError(f"{name} must be a time from the beginning, in seconds or as MM:SS or H:MM:SS, not {value!r:.40}")


def checked_callback(name: str, callback: Callable[..., object] | None) -> Callable[..., object] | None:
    """Returns the callback. It refuses what is not callable, and a generator function, which a call would not run."""
    is_generator = inspect.isgeneratorfunction(callback) or inspect.isasyncgenfunction(callback)
    if callback is not None and (is_generator or not callable(callback)):
        raise UsageError(f"{name} must be a function that does not yield, not {callback!r:.40}")
    return callback


def plain_callback(name: str, callback: Callable[..., object] | None) -> Callable[..., object] | None:
    """Wraps a callback for a caller that cannot await. An async one is refused now, or when it gives a coroutine."""
    refusal = f"{name} cannot be async here, since nothing would await it; transcribe_async takes such callbacks"
    if inspect.iscoroutinefunction(checked_callback(name, callback)):
        raise UsageError(refusal)
    if callback is None:
        return None

    def call(*arguments: object) -> None:
        if inspect.iscoroutine(result := callback(*arguments)):  # as from a lambda that calls an `async def`
            result.close()
            raise UsageError(refusal)

    return call
