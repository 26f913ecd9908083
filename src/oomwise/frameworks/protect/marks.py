"""Which trainers are protected. The patches are on their classes, and pass every other trainer's calls on."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from oomwise._base.errors import say
from oomwise.cures.guard.protector import Protector
from oomwise.frameworks.protect import plain_loop

_ATTRIBUTE = "_oomwise_protection"
everything = SimpleNamespace(is_marked=False)
_running: list["Mark"] = []


class Mark:
    """Travels with a pickled trainer, so that a spawned rank patches its own classes."""

    def __init__(self, install: Callable[[str], None] | None = None, module_name: str = "") -> None:
        if install is not None:
            install(module_name)
        self._arguments = install, module_name
        self.training, self.evaluation = Protector(), Protector()
        self._said: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Mark, self._arguments

    def say_once(self, message: str) -> None:
        plain_loop.notice.is_due = False
        if message not in self._said:
            self._said.add(message)
            say(message)


def mark(owner: object, new: Mark) -> None:
    vars(owner).setdefault(_ATTRIBUTE, new)


def mark_of(trainer: Any) -> Mark | None:
    if _ATTRIBUTE not in vars(trainer) and (everything.is_marked or hasattr(vars(trainer).get("model"), _ATTRIBUTE)):
        mark(trainer, Mark())
    found: Mark | None = vars(trainer).get(_ATTRIBUTE)
    return found


@contextlib.contextmanager
def in_force(mark: Mark | None) -> Iterator[None]:
    """The cures that belong to no trainer apply while a protected one runs."""
    if mark is not None:
        _running.append(mark)
    try:
        yield
    finally:
        if mark is not None:
            _running.remove(mark)


def is_any_in_force() -> bool:
    return bool(everything.is_marked or _running)
