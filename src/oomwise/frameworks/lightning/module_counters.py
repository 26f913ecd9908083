"""Keeps a LightningModule's own counters and lists right when a step runs several times, or in parts."""

import collections
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from oomwise._base.sizes import MIB
from oomwise._torch import tree
from oomwise.cures.guard.work import Undo
from oomwise.frameworks.common.merging import ALL_ZERO
from oomwise.probe.user_frames import is_user_module

_MOST_DICT_ENTRIES, _MOST_DEPTH = 64, 3
_TORCH_ATTRIBUTES = frozenset(vars(torch.nn.Module()))


class _SavedEntry(NamedTuple):
    """One entry of a dict as it was: the object, and a copy of its content (for a list, just its length)."""

    holder: dict[Any, Any]
    key: Any
    value: Any
    content: Any

    def restore(self) -> None:
        self.holder[self.key] = self.value
        if isinstance(self.value, torch.Tensor):
            self.value.data.copy_(self.content)
        elif isinstance(self.value, collections.deque):
            self.value.clear()
            self.value.extend(self.content)
        elif type(self.value) is list:
            del self.value[self.content :]


_Entries = dict[tree.Path, _SavedEntry]


class _Change(NamedTuple):
    before: _SavedEntry
    after: _SavedEntry
    appended: list[Any]

    def redo(self) -> None:
        if type(self.after.value) is list:
            self.after.value.extend(self.appended)
        self.after.restore()


def _entries(holder: dict[Any, Any], path: tree.Path = ()) -> Iterator[tuple[tree.Path, _SavedEntry]]:
    """Yields the numbers, small tensors and lists in a dict, and in the small dicts and user's objects within it."""
    for key, value in list(holder.items()):
        kind, here = type(value), (*path, key)
        if kind in (int, float):
            yield here, _SavedEntry(holder, key, value, value)
        elif kind is torch.Tensor and value.layout is torch.strided and not value.requires_grad and value.nbytes <= MIB:
            yield here, _SavedEntry(holder, key, value, value.clone())
        elif kind in (list, collections.deque):
            yield here, _SavedEntry(holder, key, value, len(value) if kind is list else list(value))
        elif len(path) < _MOST_DEPTH and key not in _TORCH_ATTRIBUTES:
            inner = (
                value if isinstance(value, dict) else getattr(value, "__dict__", None) if _is_user_class(kind) else None
            )
            if isinstance(inner, dict) and len(inner) <= _MOST_DICT_ENTRIES:
                yield from _entries(inner, here)


def _is_user_class(kind: type) -> bool:
    return is_user_module(kind.__module__) and not issubclass(kind, (type, torch.nn.Module))


def _appended(before: _SavedEntry, after: _SavedEntry) -> list[Any]:
    if type(after.value) is list:
        return list(after.value[before.content :]) if after.value is before.value else []
    old, new = before.content, after.content
    # A full deque drops as many as it gains.
    for count in range(max(0, len(new) - len(old)), len(new)):
        if all(map(operator.is_, new[: len(new) - count], old[count - len(new) :])):
            return list(new[len(new) - count :])
    return list(new)


def _is_sequence(entry: _SavedEntry) -> bool:
    return type(entry.value) in (list, collections.deque)


def _difference(before: Any, after: Any) -> Any:
    """Returns `after - before`, which is 0 where nothing changed, even for infinity and NaN."""
    if not (isinstance(before, torch.Tensor) or isinstance(after, torch.Tensor)):
        return 0 if after == before or (after != after and before != before) else after - before
    new = torch.as_tensor(after)
    old = torch.as_tensor(before, device=new.device)
    if old.dim() and old.shape != new.shape:
        return new
    new, old = (one.long() if one.dtype is torch.bool else one for one in (new, old))
    return torch.where((new == old) | (new.isnan() & old.isnan()), 0, new - old)


class ModuleCounters:
    """Records what each pass adds to the module's attributes, so that it can be undone, or merged like any result.

    A number that never changed in the trials before a split is left as the parts leave it.
    """

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._changes_by_pass: list[dict[tree.Path, _Change]] = []

    def snapshot(self) -> _Entries:
        return dict(_entries(vars(self._owner)))

    def record_pass(self, before: _Entries) -> dict[str, Any]:
        """Returns what has been appended and added since `before`, in a form that can be merged."""
        changes, appended, added = {}, {}, {}
        for path, entry in self.snapshot().items():
            old = before.get(path) or (entry._replace(content=0) if type(entry.value) is list else None)
            if old is None or _is_sequence(old) != _is_sequence(entry):
                continue
            if not _is_sequence(entry):
                added[path] = _difference(old.content, entry.content)
                if entry.value is not old.value or isinstance(entry.value, torch.Tensor):
                    changes[path] = _Change(old, entry, [])
            elif items := _appended(old, entry):
                appended[path], changes[path] = _as_tensor_if_numbers(items), _Change(old, entry, items)
        self._changes_by_pass = [*self._changes_by_pass, changes]
        return {"appended": appended, "added": added}

    def save_state(self) -> Undo:
        """Returns a function that takes back the changes of later passes. What hooks have changed stays."""
        wanted = self._changes_by_pass

        def undo() -> None:
            shared = sum(one is other for one, other in zip(self._changes_by_pass, wanted, strict=False))
            for changes in reversed(self._changes_by_pass[shared:]):
                for change in changes.values():
                    change.before.restore()
            for changes in wanted[shared:]:
                for change in changes.values():
                    change.redo()
            self._changes_by_pass = wanted

        return undo

    def _first_values(self) -> _Entries:
        return {path: change.before for changes in reversed(self._changes_by_pass) for path, change in changes.items()}

    def rewind(self, rules: dict[tree.Path, str]) -> None:
        """Resets the counters to their values before the step, which each part must see as the whole batch would."""
        for path, entry in self._first_values().items():
            if rules.get(path, ALL_ZERO) != ALL_ZERO:
                entry.restore()

    def merge_parts(self, merged: dict[str, Any], rules: dict[tree.Path, str]) -> None:
        """Replaces the changes that the parts made with their merged form."""
        first = self._first_values()
        for path, (are_numbers, items) in merged["appended"].items():
            first[path].restore()
            first[path].value.extend(items.tolist() if are_numbers else items)
        for path, amount in merged["added"].items():
            if path in first and rules[path] != ALL_ZERO:
                first[path].holder[first[path].key] = first[path].content + amount


def _as_tensor_if_numbers(items: list[Any]) -> tuple[bool, Any]:
    """Returns (True, a tensor) for plain numbers, which can be merged per row or per batch, or (False, items)."""
    for kind, dtype in ((int, torch.int64), (float, torch.float64)):
        if all(type(item) is kind and not abs(item) >= 2**63 for item in items):
            return True, torch.tensor(items, dtype=dtype, device="cpu")
    return False, items
