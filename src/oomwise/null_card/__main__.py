"""`python -m oomwise.null_card [FIELD=VALUE ...] COMMAND ...` runs a command on the null card."""

import dataclasses
import itertools
import os
import sys
from pathlib import Path
from typing import Any

from oomwise._base.errors import OomwiseError
from oomwise._base.sizes import parse_size
from oomwise.null_card import NullCard

_FIELDS = [field.name for field in dataclasses.fields(NullCard)]


def _parse(name: str, text: str) -> Any:
    if name not in _FIELDS:
        raise OomwiseError(f"the null card has no field {name!r}: choose from {', '.join(_FIELDS)}")
    if name == "account":
        return Path(text).absolute()
    if text.isdecimal():
        return int(text)
    if name.endswith("_bytes"):
        return parse_size(text)
    raise OomwiseError(f"{name} must be a whole number, not {text!r}")


def main(words: list[str]) -> str:
    """Returns only if it cannot run the command, with the reason."""
    settings = [word.split("=", 1) for word in itertools.takewhile(lambda word: "=" in word, words)]
    if not (command := words[len(settings) :]):
        return "usage: python -m oomwise.null_card [FIELD=VALUE ...] COMMAND ..."
    try:
        card = NullCard(**{name: _parse(name, text) for name, text in settings})
        os.execvpe(command[0], command, os.environ | card.environment())
    except OomwiseError as error:
        return f"oomwise: {error}"
    except OSError as error:
        return f"oomwise: cannot run {command[0]}: {error.strerror}"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
