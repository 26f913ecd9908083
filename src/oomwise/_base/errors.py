"""The exception for bad input, and the function that prints oomwise's own messages during a run."""

import contextlib
import errno
import os
import sys
from collections.abc import Mapping

# A full disk, a full quota, and `ulimit -f`.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class OomwiseError(Exception):
    """Bad input. The message is one line that names the cause and the way out."""

    details: Mapping[str, object] = {}  # for --json, beside the message


def printable(text: str) -> str:
    """Returns the text with control characters escaped, so that a name or path cannot control the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(message: str) -> None:
    """Writes one line to standard error, even if the job has replaced or closed `sys.stderr`."""
    if sys.__stderr__ is None:  # started without one, so descriptor 2 may now be one of the job's files
        return
    with contextlib.suppress(OSError):
        os.write(2, f"oomwise: {printable(message)}\n".encode(errors="backslashreplace"))
