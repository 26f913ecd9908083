"""Where a search starts. An object goes by the name under which it is first reached."""

import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from oomwise._base.code_origin import is_own_file, is_user_file
from oomwise.evidence.records import LAST_TRACEBACK
from oomwise.probe import notebook
from oomwise.probe.attributes import class_attribute, class_attributes, type_name
from oomwise.probe.holders.edges import Kind, named_variables
from oomwise.probe.holders.tree import Node, Scope
from oomwise.probe.user_frames import frames_outward, is_user_module, module_file

Root = tuple[Node, object]

_DATA_KINDS = (Kind.TENSOR, Kind.ARRAY, Kind.COLLECTION, Kind.CACHE, Kind.INSTANCE)


def running_frames() -> list[FrameType]:
    """The job's frames, outermost first, and the main thread's before the others'.

    None of ours may be left in a variable: that would be a cycle, and would keep the job's frames alive with it.
    """
    tops = sys._current_frames()
    try:
        threads = sorted(tops, key=lambda thread: thread != threading.main_thread().ident)
        stacks = (reversed(list(frames_outward(tops[thread]))) for thread in threads)
        return [frame for stack in stacks for frame in stack if not is_own_file(frame.f_code.co_filename)]
    finally:
        tops.clear()


def _namespaces(of_user: bool) -> Iterator[tuple[str, dict[Any, Any]]]:
    for name, module in sorted(sys.modules.copy().items(), key=lambda entry: entry[0] != "__main__"):
        is_module = type(name) is str and issubclass(type(module), ModuleType)
        if is_module and name.partition(".")[0] != "oomwise" and is_user_module(name) == of_user:
            yield name, dict(object.__getattribute__(module, "__dict__"))


def _is_dunder(name: object) -> bool:
    return type(name) is not str or name.startswith("__")


def variable_roots(frames: list[FrameType]) -> Iterator[list[Root]]:
    """Scope by scope from the outside in. Inner frames come and go, and a holder must keep its name all the same."""
    yield [*_user_globals(), *_homeless_globals(frames)]
    for frame in frames:
        yield [(Node(label, scope), value) for label, value, scope in named_variables(frame)]
    # These come last, so that they are charged only with what forgetting them would free.
    yield [(Node(name, None), value) for name, value in notebook.outputs()]
    if (error := getattr(sys, "last_value", None)) is not None:
        yield [(Node(LAST_TRACEBACK, None), error)]


def _user_globals() -> Iterator[Root]:
    for module, namespace in _namespaces(of_user=True):
        prefix = "" if module == "__main__" else f"{module}."
        not_the_users = notebook.shell_names() if module == "__main__" else ()
        for name, value in namespace.items():
            if not _is_dunder(name) and name not in not_the_users:
                yield Node(prefix + name, Scope(name, module_file(module), in_notebook=bool(not_the_users))), value


def _homeless_globals(frames: list[FrameType]) -> Iterator[Root]:
    """A script's function that was pickled into this process has globals that belong to no module."""
    seen = {id(getattr(sys.modules.get("__main__"), "__dict__", None))}
    for frame in frames:
        namespace = frame.f_globals
        if id(namespace) not in seen and type(namespace) is dict and namespace.get("__name__") == "__main__":
            seen.add(id(namespace))
            for name, value in namespace.copy().items():
                if not _is_dunder(name):
                    yield Node(name, Scope(name, frame.f_code.co_filename)), value


def library_roots(kind_of: Callable[[object], Kind]) -> Iterator[Root]:
    """Data that libraries keep in their modules and classes."""
    for module, namespace in _namespaces(of_user=False):
        for name, value in namespace.items():
            kind = kind_of(value)
            if kind in _DATA_KINDS and not _is_dunder(name):
                yield Node(f"{module}.{name}", None), value
            elif kind is Kind.CLASS and class_attribute(value, "__module__") is namespace.get("__name__"):
                for attribute, member in class_attributes(value).items():
                    if kind_of(member) in (Kind.COLLECTION, Kind.CACHE) and not _is_dunder(attribute):
                        yield Node(f"{module}.{name}.{attribute}", None), member


def dataset_roots(dataset: object, frames: list[FrameType]) -> Iterator[Root]:
    """The dataset under the user's name for it, if it has one, and the globals that its methods read."""
    user_frames = [frame for frame in frames if is_user_file(frame.f_code.co_filename)]
    named = (node for scope in variable_roots(user_frames) for node, value in scope if value is dataset)
    yield next(named, Node(type_name(type(dataset)), None)), dataset
    for method in ("__getitem__", "__getitems__", "__iter__"):
        function = class_attribute(type(dataset), method)
        if type(function) is FunctionType and is_user_file(function.__code__.co_filename):
            for name in function.__code__.co_names:
                if name in function.__globals__:
                    yield Node(name, Scope(name, function.__code__.co_filename)), function.__globals__[name]
