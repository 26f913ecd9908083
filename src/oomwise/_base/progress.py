"""Holds the current stage of a slow command. The work reports it here, and `cli/progress.py` draws it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Stage(NamedTuple):
    label: str
    done: int = 0
    total: int | None = None


current = Stage("working")


def note(label: str, done: int = 0, total: int | None = None) -> None:
    global current
    current = Stage(label, done, total)


def counting(items: Sequence[T], label: str) -> Iterator[T]:
    """Yields the items, and reports how many are done."""
    for done, item in enumerate(items):
        note(label, done, len(items))
        yield item
