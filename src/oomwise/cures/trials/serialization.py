"""Pickles the calls, results and exceptions that pass between the parent and a trial's process."""

import io
import marshal
import pickle
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle

# In a trial's process, the ids of the classes that existed before the call, and that the parent therefore has too.
parent_class_ids: set[int] = set()


def dumps(value: object, proxy_id: Callable[[object], object], to_parent: bool = False) -> bytes:
    """Pickles the value. An object for which `proxy_id` is not None stays in the parent, and is sent as that id."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, one: object) -> object:
            return proxy_id(one)

        def reducer_override(self, one: Any) -> Any:
            if type(one) is CodeType:  # cloudpickle would drop its file name, which tracebacks and findings need
                return marshal.loads, (marshal.dumps(one),)
            if to_parent and isinstance(one, type) and (one.__module__ == "__main__" or "<locals>" in one.__qualname__):
                if id(one) in parent_class_ids:  # by name, since its methods may refer to large globals
                    return _find_class, (id(one), one.__module__, one.__qualname__)
                return pickle.loads, (cloudpickle.dumps(one),)
            if to_parent and issubclass(type(one), BaseException) and not _survives_pickling(one):
                return _new_exception, (type(one), one.args, vars(one))
            return super().reducer_override(one)

    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()


def loads(data: bytes, resolve_proxy: Callable[[Any], object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, proxy_id: Any) -> object:
            return resolve_proxy(proxy_id)

    return Unpickler(io.BytesIO(data)).load()


def all_classes() -> dict[int, type]:
    """Returns every class in this process, by its id."""
    found: dict[int, type] = {id(object): object}
    pending: list[type] = [object]
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.pop())
        pending += [kind for kind in subclasses if id(kind) not in found]
        found |= {id(kind): kind for kind in subclasses}
    return found


def _find_class(class_id: int, module: str, name: str) -> type:
    """Returns the parent's own class. A copy would not be caught by its `except`, nor equal its dataclass."""
    named = [kind for kind in all_classes().values() if kind.__qualname__ == name and kind.__module__ == module]
    return next((kind for kind in named if id(kind) == class_id), named[-1])


def _survives_pickling(error: BaseException) -> bool:
    """Pickle rebuilds an exception by calling its class with its `args`, which many constructors do not accept."""
    if type(error).__reduce__ is not BaseException.__reduce__:
        return True
    try:
        return type(error)(*error.args).args == error.args
    except Exception:
        return False


def _new_exception(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error
