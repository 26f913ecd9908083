"""Reads the attributes of objects and the variables of frames, without running their code or changing them."""

import dis
import functools
import inspect
import itertools
import sys
from types import CodeType, FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any

_mro = type.__dict__["__mro__"].__get__
_class_dict = type.__dict__["__dict__"].__get__
_dict_offset = type.__dict__["__dictoffset__"].__get__
type_name = type.__dict__["__name__"].__get__
instance_bytes = type.__dict__["__basicsize__"].__get__


def class_attributes(cls: type) -> dict[str, Any]:
    return dict(_class_dict(cls))


def class_attribute(cls: type, name: str) -> Any:
    for base in _mro(cls):
        members = _class_dict(base)
        if name in members:
            return members[name]
    return None


def attributes(value: object) -> dict[Any, Any]:
    """Returns the entries of an instance's `__dict__` and `__slots__`, as a new dict."""
    found: dict[Any, Any] = {}
    cls = type(value)
    descriptor = class_attribute(cls, "__dict__")
    if type(descriptor) in (GetSetDescriptorType, MemberDescriptorType) and _dict_offset(cls):
        namespace = descriptor.__get__(value)
        if type(namespace) is dict:
            found.update(namespace)
    if class_attribute(cls, "__slots__"):
        for base in _mro(cls):
            for name, member in _class_dict(base).items():
                if type(member) is MemberDescriptorType:
                    try:
                        found[name] = member.__get__(value)
                    except AttributeError:  # an empty slot
                        continue
    return found


def frame_variables(frame: FrameType) -> dict[str, Any]:
    """Returns a function's local variables, and nothing for a module or a class body."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    # Before 3.13, `f_locals` refills the very dict that `locals()` returns, and the frame keeps it. Left full,
    # it would keep a deleted checkpoint alive; and code that holds it must not see it change.
    if _asks_for_its_locals(code):
        return {}
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if type(frame.f_trace) not in (FunctionType, MethodType):  # a debugger writes the dict back into the frame
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables


@functools.lru_cache(maxsize=256)
def _asks_for_its_locals(code: CodeType) -> bool:
    if "locals" in code.co_names or "exec" in code.co_names:
        return True
    return "vars" in code.co_names and any(
        load.argval == "vars" and "CALL" in call.opname and not call.arg
        for load, call in itertools.pairwise(dis.get_instructions(code))
    )


def function_name(code: CodeType) -> str:
    """Returns a name such as `Trainer.evaluate`, without the functions that it is nested in."""
    return str(getattr(code, "co_qualname", code.co_name)).rpartition("<locals>.")[2]
