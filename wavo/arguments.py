"""Checks of the numbers that callers pass."""

import numbers

from wavo.errors import UsageError


def whole_number(name: str, value: object, low: int, high: int | None = None) -> int:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    number = value if isinstance(value, int) else float(value) if is_number else 0.5  # type: ignore[arg-type]
    if not is_number or number % 1 or number < low or (high is not None and number > high):
        span = f"of {low} or more" if high is None else f"from {low} to {high}"
        raise UsageError(f"{name} must be a whole number {span}, not {value!r:.40}")
    return int(number)
