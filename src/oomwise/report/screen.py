"""A console that is safe on any stream."""

import contextlib
from collections.abc import Iterable
from typing import TextIO

from rich.console import Console, RenderableType
from rich.text import Text

_WIDEST_COLUMNS = 120
_PIPED_COLUMNS = 100
_BEYOND_ASCII = "×█▒▓░·"
_IN_ASCII = str.maketrans({"×": "x", "→": ">", "…": "~"})


def open_console(stream: TextIO, is_plain: bool = False) -> Console:
    with contextlib.suppress(AttributeError):
        stream.reconfigure(errors="replace")  # type: ignore[attr-defined]
    console = Console(file=stream, highlight=False, force_jupyter=False, force_terminal=False if is_plain else None)
    console.width = min(console.width, _WIDEST_COLUMNS) if console.is_terminal else _PIPED_COLUMNS
    return console


def is_ascii(console: Console) -> bool:
    return _BEYOND_ASCII.encode(console.encoding, "replace").decode(console.encoding) != _BEYOND_ASCII


def write_parts(console: Console, parts: Iterable[RenderableType]) -> None:
    for part in parts:
        # Code is never wrapped, so that it can be pasted.
        with console.capture() as captured:
            console.print(part, soft_wrap=isinstance(part, Text) and bool(part.no_wrap))
        text = "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())
        console.file.write(text.translate(_IN_ASCII) if is_ascii(console) else text)
    console.file.flush()
