"""Holds back what a step logs or collects, so that it happens once, for the whole batch, however many passes ran."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from oomwise.prevent.shadow import shadowed
from oomwise.prevent.step import nests

Calls = list[tuple[str, tuple[Any, ...], dict[str, Any]]]
_LARGEST_DICT = 64
_TORCHS_OWN = frozenset(vars(torch.nn.Module()))


@contextlib.contextmanager
def calls_held_back(owner: object, names: Iterable[str]) -> Iterator[Calls]:
    calls: Calls = []

    def recorder(name: str) -> Any:
        def record(*args: Any, **kwargs: Any) -> None:
            calls.append((name, args, kwargs))

        return torch.compiler.disable(record) if "torch._dynamo" in sys.modules else record

    with contextlib.ExitStack() as stack:
        for name in names:
            if hasattr(owner, name):
                stack.enter_context(shadowed(owner, name, recorder(name)))
        yield calls


def make_calls(owner: object, calls: Calls) -> None:
    for name, args, kwargs in calls:
        getattr(owner, name)(*args, **kwargs)


class Tallies:
    """The lists that a step appends to, and the numbers that it adds to, on its module or in a dict there."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._lengths = {path: len(value) for path, value in self._entries() if type(value) is list}
        self._numbers = {path: _copy(value) for path, value in self._entries() if _is_number(value)}
        self._latest: dict[nests.Path, Any] = {}

    def _entries(self) -> Iterator[tuple[nests.Path, Any]]:
        for name, value in vars(self._owner).items():
            yield (name,), value
            if isinstance(value, dict) and len(value) <= _LARGEST_DICT and name not in _TORCHS_OWN:
                yield from (((name, key), inner) for key, inner in value.items())

    def _holder(self, path: nests.Path) -> Any:
        return vars(self._owner) if len(path) == 1 else vars(self._owner)[path[0]]

    def take_back(self) -> dict[str, Any]:
        """Undoes a pass's changes, and returns them in a form that can be merged."""
        appended, added = {}, {}
        for path, value in list(self._entries()):
            start = self._lengths.get(path, 0)
            if type(value) is list and len(value) > start:
                appended[path] = _packed(value[start:])
                del value[start:]
            elif path in self._numbers and _is_number(value):
                before = self._numbers[path]
                # A sum that this pass leaves as it was must still be there, for the parts to be alike.
                added[path], self._latest[path] = value - before, value
                self._holder(path)[path[-1]] = _copy(before)
        return {"appended": appended, "added": added}

    def apply(self, changes: dict[str, Any], is_merged: bool) -> None:
        for path, (are_numbers, items) in changes["appended"].items():
            self._holder(path)[path[-1]].extend(items.tolist() if are_numbers else items)
        for path, amount in changes["added"].items():
            self._holder(path)[path[-1]] = self._numbers[path] + amount if is_merged else self._latest[path]


def _is_number(value: object) -> bool:
    return type(value) in (int, float) or (
        type(value) is torch.Tensor and value.dim() == 0 and value.dtype != torch.bool
    )


def _copy(number: Any) -> Any:
    return number.detach().clone() if isinstance(number, torch.Tensor) else number


def _packed(items: list[Any]) -> tuple[bool, Any]:
    """Plain numbers may be one for each row or one for the batch. As a tensor they can be merged either way."""
    for kind, dtype in ((int, torch.int64), (float, torch.float64)):
        if all(type(item) is kind and not abs(item) >= 2**63 for item in items):
            return True, torch.tensor(items, dtype=dtype, device="cpu")
    return False, items
