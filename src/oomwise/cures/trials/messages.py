"""Turns calls, results and errors into bytes and back."""

import io
import marshal
import pickle
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle


class RemoteTraceback(Exception):
    """The cause of an error that came from a trial's process. Its text is the traceback there."""


def dumps(value: object, number_of: Callable[[object], object], going_home: bool) -> bytes:
    """`number_of` names the objects that stay in the parent, and gives None for all others."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, one: object) -> object:
            return number_of(one)

        def reducer_override(self, one: Any) -> Any:
            if type(one) is CodeType:  # cloudpickle would drop its file's name, which tracebacks and findings need
                return marshal.loads, (marshal.dumps(one),)
            if (
                going_home
                and isinstance(one, type)
                and (one.__module__ == "__main__" or "<locals>" in one.__qualname__)
            ):
                return _find_class, (id(one), one.__module__, one.__qualname__, _by_value(one))
            return super().reducer_override(one)

    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()


def loads(data: bytes, object_of: Callable[[Any], object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: Any) -> object:
            return object_of(number)

    return Unpickler(io.BytesIO(data)).load()


def _by_value(kind: type) -> bytes | None:
    """Only for a class that the trial made itself: the parent has the others, whose methods may see large globals."""
    return None if id(kind) in classes_from_parent else bytes(cloudpickle.dumps(kind))


classes_from_parent: set[int] = set()


def all_classes() -> list[type]:
    found: dict[int, type] = {id(object): object}
    pending: list[type] = [object]
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.pop())
        for kind in subclasses:
            if id(kind) not in found:
                found[id(kind)] = kind
                pending.append(kind)
    return list(found.values())


def _find_class(address: int, module: str, name: str, by_value: bytes | None) -> Any:
    """A copy of the caller's class would not be caught by its `except`, nor be equal to its dataclass."""
    if by_value is not None:
        return pickle.loads(by_value)
    alike = [kind for kind in all_classes() if kind.__qualname__ == name and kind.__module__ == module]
    return next((kind for kind in alike if id(kind) == address), alike[-1])


def portable(error: BaseException) -> tuple[Any, ...]:
    """Pickle calls an exception's constructor with its `args`, which many constructors do not accept."""
    try:
        is_rebuilt_well = type(error)(*error.args).args == error.args
    except Exception:
        is_rebuilt_well = False
    has_own_way = type(error).__reduce__ is not BaseException.__reduce__
    return (error,) if is_rebuilt_well or has_own_way else (type(error), error.args, vars(error))


def rebuilt(parts: tuple[Any, ...], traceback_text: str) -> BaseException:
    error: BaseException = parts[0]
    if len(parts) > 1:
        error = parts[0].__new__(parts[0])
        error.args = parts[1]
        vars(error).update(parts[2])
    error.__cause__ = RemoteTraceback(f"\n{traceback_text.rstrip()}")
    return error


def describe(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))
