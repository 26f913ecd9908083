"""The one exception that users see, and the one way that oomwise speaks during a run."""

import contextlib
import os
import sys


class OomwiseError(Exception):
    """Bad input. The message is one line that names the cause and the way out."""


def printable(text: str) -> str:
    """Spell out control characters, so that a user's names and paths cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(message: str) -> None:
    """Write one line to standard error, whatever the job has done to `sys.stderr`."""
    if sys.__stderr__ is None:  # started without one, so descriptor 2 may now be one of the job's files
        return
    with contextlib.suppress(OSError):
        os.write(2, f"oomwise: {printable(message)}\n".encode(errors="backslashreplace"))
