"""Saves the user's state that a step can reach: generators, numbers and tensors, in variables and attributes."""

import functools
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from oomwise._torch import private_api, random_state, tree
from oomwise.probe.user_frames import is_user_module

_ABSENT = object()
_DEEPEST, _MOST_ENTRIES = 6, 64
_NUMBERS, _ATOMS = (int, float, bool), (str, bytes, type(None))
_TORCH_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
_OF_THREADS = (threading.Thread, type(threading.Lock()), type(threading.RLock()), threading.Event)


class _Table(NamedTuple):
    """An object's attributes, a dict, or a function's global variables, with a copy of the entries that count."""

    owner: object
    kind: type
    prefix: str
    now: dict[Any, Any]
    saved: dict[Any, Any]
    has_numbers: bool  # whether its numbers are ours to put back

    def replaced(self) -> list[Any]:
        if type(self.owner) is not self.kind:  # a lazy module has become what it stood for
            return []
        names = self.saved if isinstance(self.owner, FunctionType) else {**self.saved, **self.now}
        changed = [name for name in names if self.saved.get(name, _ABSENT) is not self.now.get(name, _ABSENT)]
        # A cache has its length beside it.
        if any(_holds_tensors(table.get(name)) for name in changed for table in (self.saved, self.now)):
            return changed
        return [name for name in changed if self.has_numbers and isinstance(self.now.get(name), _NUMBERS)]


def _holds_tensors(value: object) -> bool:
    return isinstance(value, torch.Tensor) or (type(value) is tuple and len(value) <= 4 and bool(tree.tensors(value)))


def _is_generator(value: object) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = (torch.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state() if hasattr(generator, "get_state") else generator.bit_generator.state


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        random_state.set_state(generator, state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


@functools.lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*(_global_names(one) for one in code.co_consts if isinstance(one, CodeType)))


def _members(kind: type) -> list[object]:
    return [one.__func__ if isinstance(one, (staticmethod, classmethod)) else one for one in vars(kind).values()]


def _is_users(kind: type) -> bool:
    return kind is SimpleNamespace or is_user_module(kind.__module__)


def _has_own_attributes(value: object) -> bool:
    """They are not the step's own if another thread may change them, as a prefetcher's does."""
    attributes = getattr(value, "__dict__", None)
    return type(attributes) is dict and not any(isinstance(one, _OF_THREADS) for one in attributes.values())


class UserState:
    """It follows the user's functions and objects, and all modules. Lists, iterators and files are not put back."""

    def __init__(
        self, code: object, has_numbers: bool, modules: list[torch.nn.Module], batch: Iterable[object]
    ) -> None:
        self.modules: list[torch.nn.Module] = []
        self.tensors: list[tuple[str, Any]] = []  # and arrays
        self._tables: list[_Table] = []
        self._cells: list[tuple[str, Any, Any]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._seen: set[int] = set()
        self._visit("", code, 0, has_numbers)
        for module in modules:
            self._visit("", module, 0, True)
        for one in batch:
            self._add_table(one, "batch.", vars(one), _DEEPEST, True)

    def _visit(self, name: str, value: Any, depth: int, has_numbers: bool) -> None:
        kind = type(value)
        if kind in _NUMBERS or kind in _ATOMS or depth > _DEEPEST or id(value) in self._seen:
            return
        self._seen.add(id(value))
        inner: Iterable[tuple[str, object]] = ()
        if kind is torch.Tensor or kind.__name__ == "ndarray":
            self.tensors.append((name, value))
        elif issubclass(kind, torch.nn.Module):
            self.modules.append(value)
            self._add_table(value, f"{kind.__name__}.", vars(value), depth, has_numbers)
            self._visit("", kind, depth, has_numbers)
            for child in private_api.submodules(value):
                self._visit("", child, depth, True)
        elif _is_generator(value):
            self._generators.append((value, _state_of(value)))
        elif issubclass(kind, type):  # its methods may use global variables
            inner = (("", one) for base in filter(_is_users, value.__mro__) for one in _members(base))
        elif kind is FunctionType:
            inner = self._add_variables(value, depth)
        elif kind is MethodType or kind is functools.partial:
            parts = [value.__self__, value.__func__] if kind is MethodType else [value.func, value.args, value.keywords]
            inner = ((name, one) for one in parts)
        elif kind in (list, tuple) and len(value) <= _MOST_ENTRIES:
            inner = ((f"{name}[{index}]", one) for index, one in enumerate(value))
        elif kind is dict and len(value) <= _MOST_ENTRIES:
            self._add_table(value, f"{name}.", value, depth, has_numbers)
        elif _is_users(kind) and _has_own_attributes(value):
            self._add_table(value, f"{kind.__name__}.", vars(value), depth, has_numbers)
            self._visit("", kind, depth, has_numbers)
        for inner_name, one in inner:
            self._visit(inner_name, one, depth + 1, has_numbers)

    def _add_table(
        self, owner: object, prefix: str, now: dict[Any, Any], depth: int, has_numbers: bool, names: Any = None
    ) -> None:
        saved = dict(now) if names is None else {name: now[name] for name in names if name in now}
        self._tables.append(_Table(owner, type(owner), prefix, now, saved, has_numbers))
        for name in saved.keys() - _TORCH_ATTRIBUTES:
            self._visit(f"{prefix}{name}", saved[name], depth + 1, has_numbers)

    def _add_variables(self, function: FunctionType, depth: int) -> Iterator[tuple[str, object]]:
        yield "", vars(function).get("__wrapped__")
        if is_user_module(function.__module__):
            names = _global_names(function.__code__)
            self._add_table(function, "", function.__globals__, depth, True, names)
            for module in (function.__globals__.get(name) for name in names):
                if type(module) is ModuleType and is_user_module(module.__name__):
                    self._add_table(function, f"{module.__name__}.", vars(module), depth, True, names)
            yield from (("", one) for one in (function.__defaults__, function.__kwdefaults__))
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                if (value := _content_of(cell)) is not _ABSENT:
                    self._cells.append((name, cell, value))
                    yield name, value

    def _replaced_cells(self) -> list[tuple[str, Any, Any]]:
        return [
            (name, cell, old)
            for name, cell, old in self._cells
            if (new := _content_of(cell)) is not old and (isinstance(new, _NUMBERS) or _holds_tensors(new))
        ]

    def changed_number(self) -> str | None:
        """Names one of the user's numbers that has changed. A library's, such as a metric's count, does not count."""
        entries = [(name, old, _content_of(cell)) for name, cell, old in self._replaced_cells()]
        for table in self._tables:
            is_users = _is_users(table.kind) or table.kind.__module__.partition(".")[0] in ("builtins", "torch")
            for name in table.replaced() if is_users and table.has_numbers else ():
                entries.append((f"{table.prefix}{name}", table.saved.get(name), table.now.get(name)))
        return next((name for name, old, new in entries if isinstance(new, _NUMBERS) and new != old), None)

    def restore(self) -> None:
        for table in self._tables:
            for name in table.replaced():
                if name in table.saved:
                    table.now[name] = table.saved[name]
                else:
                    del table.now[name]
        for _, cell, value in self._replaced_cells():
            cell.cell_contents = value
        for generator, state in self._generators:
            _set_state(generator, state)


def _content_of(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return _ABSENT
