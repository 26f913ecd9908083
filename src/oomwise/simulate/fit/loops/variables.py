"""Reads and sets the whole numbers that a loop's frame and its callers can reach, among which are its counters."""

import collections
import functools
import sys
from types import FrameType, ModuleType
from typing import Any

from oomwise._base.code_origin import CodeOrigin, is_user_file, origin_of
from oomwise.probe.attributes import class_attribute, frame_variables
from oomwise.probe.user_frames import frames_outward
from oomwise.simulate.fit.loops import frames, lists
from oomwise.simulate.fit.loops.counters import Counter

Path = tuple[object, ...]

_DEEPEST, _MOST_OBJECTS, _MOST_ENTRIES = 8, 3000, 500
# Their counters decide no memory, or must stay in step with state that cannot be moved.
_LEFT_ALONE = {"oomwise", "rich", "torch", "tqdm", "tensorboard", "wandb", *sys.stdlib_module_names}
_NAMESPACES = ("Namespace", "SimpleNamespace")
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


def job_frames(frame: FrameType | None) -> list[FrameType]:
    """Returns the user's frames and libraries' from this one outward, without torch's, Python's and ours."""
    own = (CodeOrigin.USER, CodeOrigin.UNNAMED, CodeOrigin.LIBRARY)
    return [one for one in frames_outward(frame) if origin_of(one.f_code.co_filename, True) in own]


@functools.cache
def _is_followed(kind: type) -> bool:
    is_foreign = str(kind.__module__).partition(".")[0] in _LEFT_ALONE and kind.__name__ not in _NAMESPACES
    return not (is_foreign or issubclass(kind, (type, ModuleType))) and class_attribute(kind, "__dict__") is not None


def _entries_of(value: Any) -> Any:
    kind: Any = type(value)
    if kind in _DICTS or (issubclass(kind, dict) and _is_followed(kind) and dict.__len__(value)):
        return value
    if _is_followed(kind):
        namespace = object.__getattribute__(value, "__dict__")
        return namespace if type(namespace) is dict else None
    return None


class Numbers:
    """Keep none past the moment, since it holds the job's frames."""

    def __init__(self, frame: FrameType) -> None:
        self.values: dict[Path, int] = {}
        self.lists: dict[Path, Any] = {}  # their lengths are among the values
        self._owners: dict[Path, FrameType | dict[Any, Any]] = {}
        queue: collections.deque[tuple[Path, FrameType | None, dict[Any, Any]]] = collections.deque()
        stack = job_frames(frame)
        self._users_globals = [one.f_globals for one in stack if is_user_file(one.f_code.co_filename)]
        for one in stack:
            queue.append(((one.f_code,), one, frame_variables(one)))
            if one is frame or is_user_file(one.f_code.co_filename):
                queue.append(((one.f_code.co_filename,), None, one.f_globals))
        seen: set[int] = set()
        while queue and len(seen) < _MOST_OBJECTS:
            path, owner, entries = queue.popleft()
            if owner is None and (id(entries) in seen or (len(path) > 1 and dict.__len__(entries) > _MOST_ENTRIES)):
                continue
            seen |= set() if owner else {id(entries)}
            for name, value in [one for one in dict.items(entries) if type(one[0]) in (str, int)]:
                if type(value) in (int, Counter):
                    self.values[(*path, name)], self._owners[(*path, name)] = value, owner or entries
                elif type(value) in (list, collections.deque):
                    self.values[(*path, name)], self.lists[(*path, name)] = lists.followed_length(value), value
                elif (
                    len(path) < _DEEPEST and name not in ("_modules", "__builtins__") and (inner := _entries_of(value))
                ):
                    queue.append(((*path, name), None, inner))

    def set(self, path: Path, value: int, slope: int) -> int:
        """Returns what it has become, since a list may not take that length."""
        if path in self.lists:
            return lists.set_length(self.lists[path], value, slope, self._users_globals)
        if isinstance(owner := self._owners[path], FrameType):
            frames.set_variables(owner, {str(path[-1]): value})
        else:
            dict.__setitem__(owner, path[-1], value)
        return int(value)

    def room_in(self, path: Path) -> int:
        """Returns how many more items a bounded queue takes, and otherwise 0."""
        most = getattr(self.lists.get(path), "maxlen", None)
        return most - len(self.lists[path]) if most else 0
