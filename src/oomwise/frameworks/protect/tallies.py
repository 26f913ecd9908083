"""Follows what a step collects on its module: the lists that it appends to, and the numbers that it adds to."""

import collections
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from oomwise._base.sizes import MIB
from oomwise._torch import tree
from oomwise.cures.guard.shares import UNSEEN
from oomwise.cures.guard.work import Undo
from oomwise.probe.user_frames import is_user_module

_LARGEST_DICT, _DEEPEST = 64, 3
_TORCHS_OWN = frozenset(vars(torch.nn.Module()))


class _Cell(NamedTuple):
    """One entry of a dict as it was: the object, and its content where that can change in place."""

    holder: dict[Any, Any]
    key: Any
    value: Any
    content: Any

    def put_back(self) -> None:
        self.holder[self.key] = self.value
        if isinstance(self.value, torch.Tensor):
            self.value.data.copy_(self.content)
        elif isinstance(self.value, collections.deque):
            self.value.clear()
            self.value.extend(self.content)
        elif type(self.value) is list:
            del self.value[self.content :]


_Cells = dict[tree.Path, _Cell]


class _Change(NamedTuple):
    before: _Cell
    after: _Cell
    appended: list[Any]

    def redo(self) -> None:
        if type(self.after.value) is list:
            self.after.value.extend(self.appended)
        self.after.put_back()


def _cells(holder: dict[Any, Any], path: tree.Path = ()) -> Iterator[tuple[tree.Path, _Cell]]:
    for key, value in list(holder.items()):
        kind, here = type(value), (*path, key)
        if kind in (int, float):
            yield here, _Cell(holder, key, value, value)
        elif kind is torch.Tensor and value.layout is torch.strided and not value.requires_grad and value.nbytes <= MIB:
            yield here, _Cell(holder, key, value, value.clone())
        elif kind in (list, collections.deque):
            yield here, _Cell(holder, key, value, len(value) if kind is list else list(value))
        elif len(path) < _DEEPEST and key not in _TORCHS_OWN:
            inner = value if isinstance(value, dict) else getattr(value, "__dict__", None) if _is_users(kind) else None
            if isinstance(inner, dict) and len(inner) <= _LARGEST_DICT:
                yield from _cells(inner, here)


def _is_users(kind: type) -> bool:
    return is_user_module(kind.__module__) and not issubclass(kind, (type, torch.nn.Module))


def _appended(before: _Cell, after: _Cell) -> list[Any]:
    if type(after.value) is list:
        return list(after.value[before.content :]) if after.value is before.value else []
    old, new = before.content, after.content
    # A full deque drops as many as it gains.
    for count in range(max(0, len(new) - len(old)), len(new)):
        if all(map(operator.is_, new[: len(new) - count], old[count - len(new) :])):
            return list(new[len(new) - count :])
    return list(new)


def _is_sequence(cell: _Cell) -> bool:
    return type(cell.value) in (list, collections.deque)


def _difference(before: Any, after: Any) -> Any:
    """0 where nothing changed, even at infinity."""
    if not (isinstance(before, torch.Tensor) or isinstance(after, torch.Tensor)):
        return 0 if after == before or (after != after and before != before) else after - before
    new = torch.as_tensor(after)
    old = torch.as_tensor(before, device=new.device)
    if old.dim() and old.shape != new.shape:
        return new
    new, old = (one.long() if one.dtype is torch.bool else one for one in (new, old))
    return torch.where((new == old) | (new.isnan() & old.isnan()), 0, new - old)


class Tallies:
    """The parts' additions are merged like any result. What the check never saw change is left to itself."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._passes: list[dict[tree.Path, _Change]] = []

    def look(self) -> _Cells:
        return dict(_cells(vars(self._owner)))

    def note_pass(self, before: _Cells) -> dict[str, Any]:
        """Returns what the pass has changed, in a form that can be merged."""
        changes, appended, added = {}, {}, {}
        for path, cell in self.look().items():
            old = before.get(path) or (cell._replace(content=0) if type(cell.value) is list else None)
            if old is None or _is_sequence(old) != _is_sequence(cell):
                continue
            if not _is_sequence(cell):
                added[path] = _difference(old.content, cell.content)
                if cell.value is not old.value or isinstance(cell.value, torch.Tensor):
                    changes[path] = _Change(old, cell, [])
            elif items := _appended(old, cell):
                appended[path], changes[path] = _packed(items), _Change(old, cell, items)
        self._passes = [*self._passes, changes]
        return {"appended": appended, "added": added}

    def save_state(self) -> Undo:
        """Only what passes have changed goes back. What hooks have changed stays."""
        wanted = self._passes

        def undo() -> None:
            shared = sum(one is other for one, other in zip(self._passes, wanted, strict=False))
            for changes in reversed(self._passes[shared:]):
                for change in changes.values():
                    change.before.put_back()
            for changes in wanted[shared:]:
                for change in changes.values():
                    change.redo()
            self._passes = wanted

        return undo

    def _first_values(self) -> _Cells:
        return {path: change.before for changes in reversed(self._passes) for path, change in changes.items()}

    def rewind(self, rules: dict[tree.Path, str]) -> None:
        """Each part must see the counters that the whole batch would have."""
        for path, cell in self._first_values().items():
            if rules.get(path, UNSEEN) != UNSEEN:
                cell.put_back()

    def merge_parts(self, merged: dict[str, Any], rules: dict[tree.Path, str]) -> None:
        first = self._first_values()
        for path, (are_numbers, items) in merged["appended"].items():
            first[path].put_back()
            first[path].value.extend(items.tolist() if are_numbers else items)
        for path, amount in merged["added"].items():
            if path in first and rules[path] != UNSEEN:
                first[path].holder[first[path].key] = first[path].content + amount


def _packed(items: list[Any]) -> tuple[bool, Any]:
    """Plain numbers may be one for each row or one for the batch. As a tensor they can be merged either way."""
    for kind, dtype in ((int, torch.int64), (float, torch.float64)):
        if all(type(item) is kind and not abs(item) >= 2**63 for item in items):
            return True, torch.tensor(items, dtype=dtype, device="cpu")
    return False, items
