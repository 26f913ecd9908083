"""Notes which of the user's lines have run a model, and by which names the user's code knows its models."""

import collections
import sys
from pathlib import Path
from types import FrameType

import torch

from oomwise._base.code_origin import CodeOrigin, is_torch_or_own_file, origin_of
from oomwise.probe.attributes import attributes, frame_variables
from oomwise.probe.user_frames import calling_frame, format_location, frames_outward, module_file
from oomwise.source.model_calls import unreached_calls


def _is_users(filename: str) -> bool:
    return origin_of(filename, True) is CodeOrigin.USER


def _is_model(value: object) -> bool:
    return issubclass(type(value), torch.nn.Module) and next(value.parameters(), None) is not None  # type: ignore[attr-defined]


class ModelUses:
    def __init__(self) -> None:
        self._lines: dict[str, set[int]] = collections.defaultdict(set)
        self._names: set[str] = set()
        self._children: set[str] = set()

    def inner_module_called(self) -> None:
        if (frame := calling_frame(is_torch_or_own_file)) is not None:
            self._lines[frame.f_code.co_filename].add(frame.f_lineno)

    def model_called(self) -> None:
        for frame in frames_outward(sys._getframe(1)):
            if _is_users(filename := frame.f_code.co_filename) and frame.f_lineno not in self._lines[filename]:
                self._lines[filename].add(frame.f_lineno)
                self._read_names(frame)

    def _read_names(self, frame: FrameType) -> None:
        variables = frame.f_globals | frame_variables(frame)
        members = attributes(variables["self"]) if "self" in variables else {}
        for name, value in (variables | members | members.get("_modules", {})).items():
            if _is_model(value):
                self._names.add(name)
                self._children |= {child for child, _ in value.named_children()}

    def unreached(self) -> list[str]:
        """Returns the places in the user's code that run a model, and that no rehearsed line came to."""
        names = {*self._lines, *filter(None, map(module_file, list(sys.modules)))}
        files = {name: Path(name) for name in sorted(names) if _is_users(name) and name.endswith(".py")}
        sources = {name: path.read_text(errors="replace") for name, path in files.items() if path.is_file()}
        return [format_location(*one) for one in unreached_calls(sources, self._lines, self._names, self._children)]
