"""Lets a script read values that do not exist, and notes each place where one could change what it does."""

import linecache
import operator
import re
import sys
from typing import Any

import torch

from oomwise._base.code_origin import is_torch_or_own_file, is_user_file
from oomwise._base.patching import Function, Patches
from oomwise.evidence.rehearsal import Guess
from oomwise.probe.user_frames import format_location, frames_outward
from oomwise.simulate.fit.values import Values

_MOST_GUESSES = 50
_IS_FINITE = re.compile(r"isnan|isinf|isfinite")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_TESTS = ("lt", "le", "gt", "ge", "eq", "ne", "bool")

guesses: dict[Guess, None] = {}


def note_guess(kind: str) -> None:
    """torch's own checks, and any library's for a NaN, take the path of a healthy step, and are left out."""
    frames = frames_outward(sys._getframe(1))
    frame = next((frame for frame in frames if not is_torch_or_own_file(frame.f_code.co_filename)), None)
    if frame is not None and len(guesses) < _MOST_GUESSES:
        filename = frame.f_code.co_filename
        is_users = is_user_file(filename)
        if not is_users and _IS_FINITE.search(
            "".join(linecache.getlines(filename)[frame.f_lineno - 1 : frame.f_lineno + 3])
        ):
            return
        name = filename if is_users else filename.replace("\\", "/").rpartition("-packages/")[2]
        location = format_location(name, frame.f_lineno) if is_users else f"{name}:{frame.f_lineno}"
        guesses[Guess(kind, location, is_users)] = None


class StandIn(float):
    """What `.item()` gives. Logging it is harmless, and comparing it is a guess."""

    __hash__ = float.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def _carrying(name: str) -> Function:
    def method(self: StandIn, *other: Any) -> Any:
        result = getattr(float, name)(self, *other)
        if type(result) is int:
            note_guess("count")
        return StandIn(result) if type(result) is float else result

    return method


def _counting(name: str) -> Function:
    def method(self: StandIn) -> Any:
        note_guess("count")
        return getattr(float, name)(self)

    return method


def _as_stand_ins(value: Any) -> Any:
    return list(map(_as_stand_ins, value)) if type(value) is list else StandIn(value)


def _guessing(name: str) -> Function:
    def method(self: StandIn, *other: Any) -> Any:
        note_guess("branch")
        return getattr(operator, name.replace("bool", "truth"))(float(self), *other)

    return method


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "neg", "abs", "round"):
    setattr(StandIn, f"__{_name}__", _carrying(f"__{_name}__"))
for _name in ("__int__", "__trunc__", "__floor__", "__ceil__"):
    setattr(StandIn, _name, _counting(_name))
for _name in _TESTS:
    setattr(StandIn, f"__{_name}__", _guessing(_name))


def install(patches: Patches, values: Values) -> None:
    def read(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        if values.is_unknown(tensor):
            if tensor.is_floating_point() and type(result) in (float, list):
                return _as_stand_ins(result)
            note_guess("branch" if type(result) is bool else "count")
        return result

    def test(original: Function, tensor: torch.Tensor) -> Any:
        if values.is_unknown(tensor):
            note_guess("branch")
        return original(tensor)

    def as_float(original: Function, tensor: torch.Tensor) -> Any:
        """`float()` will return nothing but a plain float, so what the script does with it cannot be followed."""
        if values.is_unknown(tensor):
            note_guess("count")
        return original(tensor)

    for name in ("item", "tolist", "numpy"):
        patches.wrap(torch.Tensor, name, read)
    for name in ("__int__", "__index__", "__float__"):
        patches.wrap(torch.Tensor, name, as_float)
    patches.wrap(torch.Tensor, "__bool__", test)
