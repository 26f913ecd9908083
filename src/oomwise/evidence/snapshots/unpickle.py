"""Loads a pickle of plain data. It runs no code from the file, and no file can make it hang or crash."""

import functools
import io
import pickle
import re
from typing import NoReturn

from oomwise._base.errors import OomwiseError

NOT_A_SNAPSHOT = "is not a memory snapshot"
HOW_TO_DUMP = "make one with torch.cuda.memory._dump_snapshot"

_COUNTED_OPCODES = {pickle.BINUNICODE[0]: 4, pickle.BINBYTES[0]: 4, pickle.SHORT_BINBYTES[0]: 1}
_OPCODES_THAT_END_LOADING = pickle.STOP + pickle.GLOBAL + pickle.STACK_GLOBAL
_TUPLE_OPCODES = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
_LONGEST_PLAIN_OPCODE_BYTES = 260


class _PlainUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, name: str) -> None:
        super().__init__(io.BytesIO(data))
        self._name = name

    def find_class(self, module: str, attribute: str) -> NoReturn:
        wanted = f"{module}.{attribute}"[:80]
        raise OomwiseError(f"{self._name} {NOT_A_SNAPSHOT}, since it would run code ({wanted}): {HOW_TO_DUMP}")


@functools.cache
def _plain_opcodes(highest_memo_byte: int) -> re.Pattern[bytes]:
    """Returns a regex for a run of the opcodes that snapshots use. It is ten times as fast as pickletools."""

    def counted(lengths: range, padding: bytes = b"") -> bytes:
        return b"(?:%b)" % b"|".join(b"\\x%02x%b.{%d}" % (length, padding, length) for length in lengths)

    integer = rb"(?:K.|M..|J....|\x8a%b)" % counted(range(17))
    member = integer + rb"(?:\x95.{8})?"
    alternatives = (
        rb"j....(?:j....j....j....|)",
        rb"h.(?:h.h.h.|)",
        rb"[\x94(\]})euasN\x88\x89]",
        member * 2 + rb"\x86",
        integer,
        rb"\x8c" + counted(range(256)),
        rb"X" + counted(range(256), rb"\0\0\0"),
        rb"[q\x80].|[G\x95].{8}",
        rb"r...[\0-\x%02x]" % highest_memo_byte,  # the loader reserves room for every index below this one
    )
    return re.compile(rb"(?:%b){0,2000}" % b"|".join(alternatives), re.DOTALL)


def _check_opcodes(data: bytes, name: str) -> None:
    """Rejects unsafe opcodes. Tuples may only be pairs of numbers: hashing a deeply nested one crashes or hangs."""
    skip_plain, position = _plain_opcodes(min(255, len(data) >> 24)).match, 0
    while position < len(data):
        if (run := skip_plain(data, position)) and run.end() > position:
            position = run.end()
        elif width := _COUNTED_OPCODES.get(data[position]):
            position += 1 + width + int.from_bytes(data[position + 1 : position + 1 + width], "little")
        elif data[position] in _OPCODES_THAT_END_LOADING:
            return
        elif len(data) - position < _LONGEST_PLAIN_OPCODE_BYTES and not data.endswith(pickle.STOP):
            break
        elif data[position] in _TUPLE_OPCODES:
            raise OomwiseError(f"{name} {NOT_A_SNAPSHOT}, since it nests data in tuples: {HOW_TO_DUMP}")
        else:
            raise OomwiseError(f"{name} is damaged at byte {position:,}, or {NOT_A_SNAPSHOT}: {HOW_TO_DUMP}")
    raise OomwiseError(f"{name} is truncated: copy it again, or dump it again to a disk with room")


def load_plain(data: bytes, name: str) -> object:
    _check_opcodes(data, name)
    try:
        return _PlainUnpickler(data, name).load()
    except OomwiseError:
        raise
    except MemoryError as error:
        raise OomwiseError(
            f"{name} does not fit in this machine's memory: read it on a machine with more RAM"
        ) from error
    except Exception as error:  # pickle can raise almost anything on bad data
        raise OomwiseError(f"{name} is damaged or truncated: copy it again, or {HOW_TO_DUMP}") from error
