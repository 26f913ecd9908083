"""Tells from a file's path whose code it is: the user's, a library's, torch's, Python's or ours."""

import enum
import functools
import os
import re
import sys


class CodeOrigin(enum.Enum):
    USER = enum.auto()
    UNNAMED = enum.auto()  # such as `<string>`: the user's `python -c`, or what a library generated
    LIBRARY = enum.auto()
    TORCH = enum.auto()
    PYTHON = enum.auto()
    OOMWISE = enum.auto()


_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STDLIB_FOLDER = os.path.dirname(os.path.abspath(functools.__file__)) + os.sep

# The first that matches wins.
_CERTAIN = (
    (CodeOrigin.OOMWISE, r"-packages/oomwise/"),
    (CodeOrigin.TORCH, r"-packages/torch/|/torchinductor_|^<(?:eval_with_key|invalid)"),
    (CodeOrigin.TORCH, r"/[a-z2-7]{2}/c[a-z2-7]{51}\.py$"),  # Inductor names its files by hash, wherever its cache is
    (CodeOrigin.LIBRARY, r"(?:site|dist)-packages/|\.egg/"),
    (CodeOrigin.LIBRARY, r"/(?:transformers|diffusers|datasets)_modules/|/torch/hub/"),  # code fetched with a model
    (CodeOrigin.PYTHON, r"^<frozen"),
    (CodeOrigin.UNNAMED, r"^<(?!ipython|stdin)"),
)
# For a path from another machine, where the folders of Python and of libraries built from source are not known.
_LIKELY = (
    (CodeOrigin.OOMWISE, r"/src/oomwise/"),
    (
        CodeOrigin.TORCH,
        r"(?:^|/)torch/(?:_\w+|nn|autograd|optim|utils|distributed|cuda|amp|multiprocessing|serialization|functional"
        r"|fx|jit|profiler)[/.]",
    ),
    (CodeOrigin.PYTHON, r"/lib(?:64)?/python\d[\d.]*t?/"),
    (
        CodeOrigin.LIBRARY,
        r"/src/(?:transformers|accelerate|peft|trl|diffusers|lightning)/|/pydev/|/debugpy/"
        r"|/bin/[\w-]+$|\.exe/|\.pyx$",
    ),
)


def is_own_file(path: str) -> bool:
    """Whether the file is part of the oomwise that is running."""
    return path.startswith(_OWN_FOLDER)


@functools.lru_cache(maxsize=8192)
def origin_of(path: str, is_loaded_here: bool = False) -> CodeOrigin:
    """Classifies a file of this process if `is_loaded_here`, and otherwise a path from a log or a snapshot."""
    if is_own_file(path):
        return CodeOrigin.OOMWISE
    portable = path.replace("\\", "/")
    for origin, pattern in _CERTAIN if is_loaded_here else _CERTAIN + _LIKELY:
        if re.search(pattern, portable, re.IGNORECASE):
            return origin
    if not is_loaded_here:
        return CodeOrigin.PYTHON if _is_windows_stdlib(path) else CodeOrigin.USER
    if path.startswith(tuple(folder + os.sep for folder in getattr(sys.modules.get("torch"), "__path__", ()))):
        return CodeOrigin.TORCH
    return CodeOrigin.PYTHON if path.startswith(_STDLIB_FOLDER) else CodeOrigin.USER


def _is_windows_stdlib(path: str) -> bool:
    """Windows keeps it straight under `Lib`, which is also a common name for a folder of the user's."""
    module = re.search(r"(?:\\|^[a-z]:/.*/)lib[\\/](\w+)", path, re.IGNORECASE)
    return module is not None and module[1] in sys.stdlib_module_names


def is_user_file(path: str) -> bool:
    """Whether a file of this process may be the user's own."""
    return origin_of(path, True) in (CodeOrigin.USER, CodeOrigin.UNNAMED)


def is_torch_or_own_file(path: str) -> bool:
    """Whether a file of this process is torch's or ours, so that its frame is never the one to report."""
    return origin_of(path, True) in (CodeOrigin.TORCH, CodeOrigin.OOMWISE)
