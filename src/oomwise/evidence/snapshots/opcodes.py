"""Checks a pickle's opcodes as they stream past, so that no file can make the loader hang or crash."""

import functools
import pickle
import re
from collections.abc import Iterator

from oomwise._base.errors import OomwiseError

NOT_A_SNAPSHOT = "is not a memory snapshot"
HOW_TO_DUMP = "make one with torch.cuda.memory._dump_snapshot"

_COUNTED_OPCODES = {pickle.BINUNICODE[0]: 4, pickle.BINBYTES[0]: 4, pickle.SHORT_BINBYTES[0]: 1}
_OPCODES_THAT_END_LOADING = pickle.STOP + pickle.GLOBAL + pickle.STACK_GLOBAL
_TUPLE_OPCODES = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
_LONGEST_PLAIN_OPCODE_BYTES = 260
_FRAME_BYTES = 9
_MOST_EVENT_FIELDS = 10
# A long list is written in batches. This ends one, and passes the list so far to the loader's `persistent_load`.
_NEXT_BATCH = pickle.APPENDS + pickle.MARK
_SHOW_LIST = pickle.APPENDS + pickle.DUP + pickle.BINPERSID + pickle.POP


def _counted(lengths: range | tuple[int, ...], padding: bytes = b"") -> bytes:
    return b"(?:%b)" % b"|".join(b"\\x%02x%b.{%d}" % (length, padding, length) for length in lengths)


_INTEGER = rb"(?:K.|M..|J....|\x8a%b)" % _counted(range(17))
# Tuples may only be pairs of numbers, since hashing a deeply nested one crashes or hangs.
_PAIR = re.compile(rb"(%b)(?:\x95.{8})?(%b)(?:\x95.{8})?(\x86)" % (_INTEGER, _INTEGER), re.DOTALL)
_LONGEST_PAIR_BYTES = 2 * (18 + _FRAME_BYTES) + 1


@functools.cache
def _plain_opcodes(memo_bits: int) -> re.Pattern[bytes]:
    """Returns a regex for a run of the opcodes that snapshots use. It stops at a frame, and at the end of a batch."""
    # There must be only one way to match a stack, or one that does not match takes exponential time.
    stack = rb"\]\x94(?:\((?:j....j....j....j....|(?:j....){0,3}h.){0,200}(?:j....){0,3}e|)"
    value = rb"j....|h.|K.(?:K.\x86\x94|)|J....|M..|\x8a(?:\x06......|\x07.......)|\x8c\x03...\x94|" + stack
    fields = b""
    for _ in range(_MOST_EVENT_FIELDS):
        fields = rb"(?:j....|h.)(?:%b)(?:u%b)" % (value, fields and b"|" + fields)
    alternatives = (
        rb"\}\x94\(" + fields,  # a whole event, which is five times as fast as its opcodes one by one
        rb"j....(?:j....j....j....|)",
        rb"h.(?:h.h.h.|)",
        rb"[\x94(\]})uasN\x88\x89]|e(?=[^(])",
        _INTEGER * 2 + rb"\x86",
        rb"(?=.{%d})(?!%b)%b" % (_LONGEST_PAIR_BYTES, _PAIR.pattern, _INTEGER),
        rb"\x8c" + _counted(range(256)),
        rb"X" + _counted(range(256), rb"\0\0\0"),
        rb"[q\x80].|G.{8}",
        rb"r...[\0-\x%02x]" % min(255, (1 << memo_bits) - 1),  # the loader reserves room for every index below this
    )
    return re.compile(rb"(?:%b){0,100}" % b"|".join(alternatives), re.DOTALL)


def checked_opcodes(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Yields the pickle in pieces that are safe to load. Frames are left out, since their lengths no longer hold."""
    data, position, dropped_bytes, end = b"", 0, 0, None
    while True:
        while end is None and len(data) - position < _LONGEST_PLAIN_OPCODE_BYTES:
            data, dropped_bytes, position = data[position:], dropped_bytes + position, 0
            if not (chunk := next(chunks, b"")):
                end, chunk = len(data), b"\xff" * _LONGEST_PAIR_BYTES  # no opcode, but the regex looks this far ahead
            data += chunk
        if end is not None and position >= end:
            break
        start, skip_plain = position, _plain_opcodes(((dropped_bytes + len(data)) >> 24).bit_length()).match
        while (run := skip_plain(data, position)) and run.end() > position:
            position = run.end()
        if position > start:
            yield data[start:position]
        elif data.startswith(pickle.FRAME, position):
            position += _FRAME_BYTES
        elif data.startswith(_NEXT_BATCH, position):
            position += 1
            yield _SHOW_LIST
        elif pair := _PAIR.match(data, position):
            position = pair.end()
            yield b"".join(pair.groups())
        elif width := _COUNTED_OPCODES.get(data[position]):
            position += 1 + width + int.from_bytes(data[position + 1 : position + 1 + width], "little")
            while position > len(data) and (chunk := next(chunks, b"")):
                yield data[start:]
                data, dropped_bytes, position, start = chunk, dropped_bytes + len(data), position - len(data), 0
            if position > len(data):
                break
            yield data[start:position]
        elif data[position] in _OPCODES_THAT_END_LOADING:
            yield data[position:]
            return
        elif end is not None and not data.endswith(pickle.STOP, 0, end):
            break
        elif data[position] in _TUPLE_OPCODES:
            raise OomwiseError(f"{name} {NOT_A_SNAPSHOT}, since it nests data in tuples: {HOW_TO_DUMP}")
        else:
            at = dropped_bytes + position
            raise OomwiseError(f"{name} is damaged at byte {at:,}, or {NOT_A_SNAPSHOT}: {HOW_TO_DUMP}")
    raise OomwiseError(f"{name} is truncated: copy it again, or dump it again to a disk with room")
