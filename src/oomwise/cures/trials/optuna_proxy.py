"""Keeps Optuna's trials and studies in the parent, with their storage. A trial's process gets proxies for them."""

import gc
import importlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

from oomwise._base.errors import OomwiseError

_CLASSES = (("optuna.trial", "Trial"), ("optuna.trial", "FixedTrial"), ("optuna.study", "Study"))
_ID_ATTRIBUTE = "_oomwise_proxy_id"
# An object's index in `ProxyServer.objects`, and the module and name of its class.
ProxyId = tuple[int, tuple[str, str]]
# The parent's reply: "value", "error", or "method" for an attribute that has to be called there.
Reply = tuple[str, Any]


class ProxyServer:
    """The parent's side: holds the real objects, and reads their attributes or calls their methods on request."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self._classes = {getattr(sys.modules[path[0]], path[1]): path for path in _CLASSES if path[0] in sys.modules}

    def register_all(self, arguments: Iterable[object]) -> None:
        """Registers every trial and study, since a forked child can also reach them through closures and globals."""
        for one in (*arguments, *(gc.get_referrers(*self._classes) if self._classes else ())):
            self.proxy_id(one)

    def proxy_id(self, one: object) -> ProxyId | None:
        """Registers a trial or study and returns its id. Returns None for anything else."""
        for kind, path in self._classes.items():
            # It may be a proxy itself, since a trial can start trials of its own.
            if type(one) is kind or (type(one).__base__ is kind and _ID_ATTRIBUTE in vars(one)):
                if not any(known is one for known in self.objects):
                    self.objects.append(one)
                return next(index for index, known in enumerate(self.objects) if known is one), path
        return None

    def resolve(self, proxy_id: ProxyId) -> object:
        return self.objects[proxy_id[0]]

    def reply(self, owner: object, name: str, arguments: tuple[Any, Any] | None) -> Reply:
        if name == "optimize":  # it would run here, in the parent
            raise OomwiseError(
                "study.optimize() cannot run inside isolated() on a study that was created outside: "
                "use study.optimize(oomwise.isolated(objective))"
            )
        value = getattr(owner, name)
        if arguments is not None:
            return "value", value(*arguments[0], **arguments[1])
        return ("method", None) if callable(value) else ("value", value)


class ProxyClient:
    """The child's side: makes the proxies, which send every attribute access to the parent through `request`."""

    def __init__(self, request: Callable[..., Reply]) -> None:
        self._request = request
        self._proxy_classes: dict[type, type] = {}
        self._proxies: dict[ProxyId, object] = {}

    def convert_inherited(self, server: ProxyServer) -> None:
        """Turns the copies that a fork has made into proxies, in place."""
        for one in server.objects:
            self._convert(one, server.proxy_id(one))

    def resolve(self, proxy_id: ProxyId) -> object:
        if proxy_id not in self._proxies:
            module, name = proxy_id[1]
            self._convert(object.__new__(getattr(importlib.import_module(module), name)), proxy_id)
        return self._proxies[proxy_id]

    def proxy_id(self, one: object) -> object:
        return vars(one)[_ID_ATTRIBUTE] if type(one) in self._proxy_classes.values() else None

    def _convert(self, one: Any, proxy_id: Any) -> None:
        request, base = self._request, type(one)

        def get(owner: object, name: str) -> Any:
            if name.startswith(("__", "_abc")):
                return object.__getattribute__(owner, name)
            kind, value = ("method", None) if callable(getattr(base, name, None)) else request(owner, name, None)
            return (lambda *args, **kwargs: request(owner, name, (args, kwargs))[1]) if kind == "method" else value

        if base not in self._proxy_classes:
            self._proxy_classes[base] = type(base)(base.__name__, (base,), {"__getattribute__": get})  # type: ignore[misc]
        vars(one)[_ID_ATTRIBUTE] = proxy_id
        one.__class__ = self._proxy_classes[base]
        self._proxies[proxy_id] = one
