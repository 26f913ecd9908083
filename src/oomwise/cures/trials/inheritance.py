"""What a trial must take over from its parent, and what a fork leaves broken."""

import contextlib
import gc
import io
import logging
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_TORCH_SETTINGS = (
    ("get_default_dtype", "set_default_dtype"),
    ("get_num_threads", "set_num_threads"),
    ("get_float32_matmul_precision", "set_float32_matmul_precision"),
    ("is_grad_enabled", "set_grad_enabled"),
)
_CUDNN_FLAGS = ("benchmark", "deterministic", "enabled", "allow_tf32")


class Belongings:
    """The parent's open files and pools of threads."""

    def __init__(self) -> None:
        wanted = (*_FILE_TYPES, ThreadPoolExecutor)
        found = [one for one in gc.get_objects() if type(one) in wanted]
        self._files = [one for one in found if type(one) in _FILE_TYPES]
        self._pools = [one for one in found if type(one) is ThreadPoolExecutor]

    def flush(self) -> None:
        """Before a fork, or each child would write the same buffer. And as a child ends, or its own would be lost."""
        for file in self._files:
            with contextlib.suppress(OSError, ValueError):
                if file.writable():
                    file.flush()

    def restart_pools(self) -> None:
        """A fork has a pool's bookkeeping without its threads, and would wait for them for ever."""
        for pool in self._pools:
            new = vars(ThreadPoolExecutor())
            names = ("_threads", "_work_queue", "_idle_semaphore", "_shutdown_lock")
            vars(pool).update({name: new[name] for name in names if name in new})
        for name in ("joblib.externals.loky.reusable_executor", "loky.reusable_executor"):
            if module := sys.modules.get(name):
                vars(module)["_parents_executor"], vars(module)["_executor"] = vars(module).get("_executor"), None


def redirect_handlers(old: object, new: Any) -> None:
    loggers = (logging.root, *logging.root.manager.loggerDict.values())
    for handler in (handler for logger in loggers for handler in getattr(logger, "handlers", ())):
        if vars(handler).get("stream") is old:
            handler.stream = new


def read_settings() -> dict[str, Any]:
    """For a fresh process. Mixing torch's old and new switches for TF32 makes their getters raise."""
    settings: dict[str, Any] = {"logging": logging.root.level if logging.root.handlers else None}
    if torch := sys.modules.get("torch"):
        for getter, setter in _TORCH_SETTINGS:
            with contextlib.suppress(RuntimeError):
                settings[setter] = getattr(torch, getter)()
        for flag in _CUDNN_FLAGS:
            with contextlib.suppress(RuntimeError):
                settings[flag] = getattr(torch.backends.cudnn, flag)
        if torch.are_deterministic_algorithms_enabled():
            settings["warn_only"] = torch.is_deterministic_algorithms_warn_only_enabled()
    return settings


def apply_settings(settings: dict[str, Any], send: Callable[..., object]) -> None:
    if settings["logging"] is not None:
        logging.root.setLevel(settings["logging"])
        logging.root.handlers = [_ToParent(send)]
    torch: Any = sys.modules.get("torch")
    for name, value in settings.items() if torch else ():
        if name in _CUDNN_FLAGS and getattr(torch.backends.cudnn, name) != value:
            setattr(torch.backends.cudnn, name, value)
        elif name.startswith("set_"):
            getattr(torch, name)(value)
        elif name == "warn_only":
            torch.use_deterministic_algorithms(True, warn_only=value)


class _ToParent(logging.Handler):
    def __init__(self, send: Callable[..., object]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        fields = {name: value for name, value in vars(record).items() if isinstance(value, (str, int, float))}
        self._send("log", fields | {"msg": self.format(record), "exc_text": None})
