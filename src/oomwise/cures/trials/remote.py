"""Optuna's trials and studies stay in the parent, with their storage. The child's copies pass everything on to them."""

import gc
import importlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

from oomwise._base.errors import OomwiseError

_CLASSES = (("optuna.trial", "Trial"), ("optuna.trial", "FixedTrial"), ("optuna.study", "Study"))
_NUMBER = "_oomwise_number"
# What a child asks for an attribute that is a method.
METHOD = "method"


def _classes() -> list[type]:
    return [getattr(sys.modules[module], name) for module, name in _CLASSES if module in sys.modules]


def _is_visitor(one: object, kind: type) -> bool:
    """A trial's process may start trials of its own."""
    return type(one).__base__ is kind and _NUMBER in vars(one)


class Residents:
    """The parent's side."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self._classes = _classes()

    def find_all(self, arguments: Iterable[object]) -> None:
        """A forked child can reach a trial through a closure or a global too."""
        for one in (*arguments, *(gc.get_referrers(*self._classes) if self._classes else ())):
            self.number_of(one)

    def number_of(self, one: object) -> tuple[int, int] | None:
        kinds = [index for index, kind in enumerate(self._classes) if type(one) is kind or _is_visitor(one, kind)]
        if not kinds:
            return None
        if not any(known is one for known in self.objects):
            self.objects.append(one)
        return next(index for index, known in enumerate(self.objects) if known is one), kinds[0]

    def object_of(self, number: tuple[int, int]) -> object:
        return self.objects[number[0]]

    def answer(self, owner: object, name: str, arguments: tuple[Any, Any] | None) -> tuple[str, Any]:
        if name == "optimize":  # it would run here, in the parent
            raise OomwiseError(
                "a study that was made outside an isolated call cannot run inside it: isolate the objective"
            )
        value = getattr(owner, name)
        if arguments is not None:
            return "value", value(*arguments[0], **arguments[1])
        return (METHOD, None) if callable(value) else ("value", value)


class Visitors:
    """The child's side."""

    def __init__(self, ask: Callable[..., tuple[str, Any]]) -> None:
        self._ask = ask
        self._classes: dict[type, type] = {}
        self._objects: dict[int, object] = {}

    def adopt(self, residents: Residents) -> None:
        for one in residents.objects:
            self._convert(one, residents.number_of(one))

    def object_of(self, number: tuple[int, int]) -> object:
        if number[0] not in self._objects:
            module, name = _CLASSES[number[1]]
            self._convert(object.__new__(getattr(importlib.import_module(module), name)), number)
        return self._objects[number[0]]

    def number_of(self, one: object) -> object:
        return vars(one)[_NUMBER] if type(one) in self._classes.values() else None

    def _convert(self, one: Any, number: Any) -> None:
        ask, base = self._ask, type(one)

        def get(owner: object, name: str) -> Any:
            if name.startswith(("__", "_abc")):
                return object.__getattribute__(owner, name)
            kind, value = (METHOD, None) if callable(getattr(base, name, None)) else ask(owner, name, None)
            return (lambda *args, **kwargs: ask(owner, name, (args, kwargs))[1]) if kind == METHOD else value

        if base not in self._classes:
            self._classes[base] = type(base)(base.__name__, (base,), {"__getattribute__": get})  # type: ignore[misc]
        vars(one)[_NUMBER] = number
        one.__class__ = self._classes[base]
        self._objects[number[0]] = one
