"""Leaves out routine records of a very large recording unparsed, since parsing them is most of a diagnosis."""

import math
from collections.abc import Iterator

_MOST_BYTES_READ_WHOLE = 24 * 2**20
_MOST_FILES_READ_WHOLE = 16
_BYTES_READ_THINNED = 8 * 2**20
_ROUTINE = (b'{"kind":"block"', b'{"kind":"sample"')
_NOTABLE = b'"notable":true'
_FIRST_KEPT, _LAST_KEPT = 24, 8


def stride_for(total_bytes: int, files: int) -> int:
    is_large = total_bytes > _MOST_BYTES_READ_WHOLE and files > _MOST_FILES_READ_WHOLE
    return math.ceil(total_bytes / _BYTES_READ_THINNED) if is_large else 1


def thinned(lines: list[bytes], stride: int) -> Iterator[bytes]:
    """One in `stride` of the routine lines, but all at either end and all that their writer marked."""
    if stride == 1:
        return iter(lines)
    routine = [index for index, line in enumerate(lines) if line.startswith(_ROUTINE) and _NOTABLE not in line]
    middle = routine[_FIRST_KEPT:-_LAST_KEPT]
    left_out = set(middle) - set(middle[::stride])
    return (line for index, line in enumerate(lines) if index not in left_out)
