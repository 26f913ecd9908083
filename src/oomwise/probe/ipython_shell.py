"""Reads this process's IPython shell, if it has one: the names of its cells, and the outputs that it caches."""

import re
import sys
from collections.abc import Iterator
from typing import Any

_CACHE_NAME = re.compile(r"_{1,3}|_\d+|_i+\d*|_[odi]h|In|Out")
_SHELL_PACKAGES = ("IPython.", "ipykernel.", "google.colab.")


def shell() -> Any:
    find = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return find() if find else None


def cell_name(filename: str) -> str | None:
    """Returns a name such as `In[3]` for the temporary file that stands for a cell."""
    name_of = getattr(getattr(shell(), "compile", None), "format_code_name", None)
    name = name_of(filename) if name_of else None
    return str(name[1]) if name else None


def shell_names() -> set[str]:
    """Returns the names in the user's namespace that the shell put there."""
    if (running := shell()) is None:
        return set()
    hidden = running.user_ns_hidden
    return {name for name in list(running.user_ns) if name in hidden and _CACHE_NAME.fullmatch(name)}


def is_shell_module(name: object) -> bool:
    """Returns whether the module is the shell's own, whose variable names would mean nothing to the user."""
    return type(name) is str and name.startswith(_SHELL_PACKAGES)


def outputs() -> Iterator[tuple[str, object]]:
    history = running.user_ns.get("_oh") if (running := shell()) is not None else None
    for number, value in list(history.items()) if type(history) is dict else ():
        yield f"Out[{number}]", value
