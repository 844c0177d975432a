"""Value types that several commands' flags share."""

import argparse
import math
from collections.abc import Callable
from typing import TypeVar

Number = TypeVar("Number", int, float)


def bounded(
    kind: type[Number], low: float, high: float = math.inf, *, above: bool = False
) -> Callable[[str], Number]:
    """A flag's type: a finite number from `low` to `high`. With `above`, `low` is left out."""
    least, most = f"{low:.15g}", f"{high:.15g}"
    if high == math.inf:
        span = f"above {least}" if above else f"of {least} or more"
    else:
        span = f"above {least}, up to {most}" if above else f"from {least} to {most}"
    wanted = f"a {'whole ' if kind is int else ''}number {span}"

    def parse(word: str) -> Number:
        try:
            value = kind(word)
            if math.isfinite(value) and (low < value if above else low <= value) and value <= high:
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"{word!r} is not {wanted}")

    return parse


def text(value: str) -> str:
    """An empty one is what a shell makes of an unset variable, and must not mean the default."""
    if not value.strip():
        raise argparse.ArgumentTypeError("give a value that is not empty")
    return value


port = bounded(int, 1, 65535)
positive_int = bounded(int, 1)
positive_float = bounded(float, 0, above=True)
