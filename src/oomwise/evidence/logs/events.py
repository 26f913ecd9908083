"""Finds the signs in a log, and reads what stands around each."""

import bisect
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from oomwise._base.oom_messages import KNOWN_MESSAGES, KnownMessage, MessageKind
from oomwise.evidence.logs.clues import time_at
from oomwise.evidence.logs.log import LoggedError
from oomwise.evidence.logs.numbers import read_numbers
from oomwise.evidence.logs.tracebacks import EXCEPTION, read_frames
from oomwise.evidence.logs.views import Views, unsqueezed_start

_LONGEST_MESSAGE = 6000
_MOST_HITS = 600
_WRAPPED_LINES = 3

# Source code in a traceback, and advice on what to do if memory runs out, name errors that did not happen.
_MERE_MENTION = re.compile(
    r"(?<![\w/\\.-])(?:[Ii]f|elif|except|raise|assert|import|grep|[Aa]void\w*|prevent\w*|[Ii]n case|may|might"
    r"|c(?:an|ould) (?:cause|lead|result)|risk|[Ww]hen you|[Ss]hould you)\s(?:(?![.!] ).){0,100}$"
)
_HANDLING = re.compile(r"skip|retry|retrie|recover|halv|(?:reduc|decreas|lower)ing|fall(?:ing)? back|trying (?!to)")
_RANK_BEFORE = r"--process(\d{1,6})terminatedwith"
_RANK_BESIDE = r"(?i)local_rank: (\d{1,6}) \(pid|process (\d{1,6}) terminated with|\brank[ :=]{1,2}(\d{1,6})\b(?!.*, ')"


class _Hit(NamedTuple):
    sign: KnownMessage
    part: int
    offset: int | None
    text_before: str | None


def _ends(hits: list[_Hit], views: Views) -> list[_Hit]:
    """Of thousands, the first and the last in the log."""
    hits.sort(key=lambda hit: views.squeezed.numbers[hit.part])
    return hits if len(hits) <= 2 * _MOST_HITS else hits[:_MOST_HITS] + hits[-_MOST_HITS:]


def _hits(views: Views, sign: KnownMessage) -> Iterator[_Hit]:
    squeezed = views.squeezed
    if sign.anchor not in squeezed.text:
        return
    if sign.pattern.startswith("^"):
        # Such a pattern is slow, so it is tried only on the lines that have its word.
        for index in {squeezed.locate(word.start())[0] for word in re.finditer(sign.anchor, squeezed.text)}:
            if match := re.match(sign.pattern, views.lines[squeezed.numbers[index]].body):
                yield _Hit(sign, index, None, match[0])
        return
    for match in re.finditer(sign.pattern, squeezed.text):
        end = match.end()
        goes_on = match[0][-1].isdigit() and squeezed.text[end : end + 1].isdigit() and squeezed.locate(end)[1]
        if not (goes_on and sign.where):  # -9 is not the start of -99
            yield _Hit(sign, squeezed.locate(match.start())[0], match.start(), None)


def _is_mere_mention(views: Views, hit: _Hit) -> bool:
    before = hit.text_before
    if before is None and hit.offset is not None:
        body = views.lines[views.squeezed.numbers[hit.part]].body
        before = unsqueezed_start(body, views.squeezed.locate(hit.offset)[1])
    return _MERE_MENTION.search((before or "")[-160:]) is not None


def _rank(views: Views, hit: _Hit, event: LoggedError, spawned: list[tuple[int, int]]) -> int | None:
    line = views.lines[event.line]
    if hit.sign.is_from_outside:
        # The launcher's line names the rank that died, and its prefix names the one that reports it.
        match = re.search(_RANK_BESIDE, line.text)
        return int(match[match.lastindex or 0]) if match else None
    nearby = itertools.islice(views.stream_before(hit.part), _WRAPPED_LINES)
    if (rank := next((line.rank for line in nearby if line.rank is not None), None)) is not None:
        return rank
    return next((rank for number, rank in reversed(spawned) if number < event.line), None) if event.frames else None


def _is_handled(views: Views, event: LoggedError) -> bool:
    if event.frames or event.sign.is_kill or re.match(EXCEPTION, views.lines[event.line].body):
        return False
    return any(_HANDLING.search(line.text.lower()) for line in views.lines[max(0, event.line - 1) : event.line + 2])


def find_events(views: Views) -> tuple[list[LoggedError], bool]:
    """With whether they are all there."""
    squeezed = views.squeezed
    by_sign = [list(_hits(views, sign)) for sign in KNOWN_MESSAGES]
    hits = [hit for some in by_sign for hit in some]
    stops = sorted(hit.offset for hit in hits if hit.sign.kind is MessageKind.ALLOCATOR and hit.offset is not None)
    spawned = sorted((number, int(match[1])) for number, match in squeezed.find(_RANK_BEFORE))
    error_lines = sorted(squeezed.numbers[hit.part] for hit in hits if hit.sign.where)
    events = []
    for hit in (hit for some in by_sign for hit in _ends(some, views)):
        event = LoggedError(sign=hit.sign, line=squeezed.numbers[hit.part])
        if hit.sign.where and hit.offset is not None:
            following = bisect.bisect_right(stops, hit.offset)
            length = min([_LONGEST_MESSAGE, *(stop - hit.offset for stop in stops[following : following + 1])])
            before = squeezed.text[max(0, hit.offset - _LONGEST_MESSAGE) : hit.offset]
            event.figures, event.details = read_numbers(hit.sign, before, squeezed.after(hit.offset, length))
        if event.figures.requested is None and _is_mere_mention(views, hit):
            continue
        if hit.sign.where:
            if not hit.sign.is_from_outside:
                event.frames = read_frames(views.stream_before(hit.part))
            event.rank = _rank(views, hit, event, spawned)
            event.quiet_lines = event.line - error_lines[max(0, bisect.bisect_left(error_lines, event.line) - 1)]
            event.time_s = time_at(views, event.line)
            event.is_handled = _is_handled(views, event)
        events.append(event)
    return sorted(events, key=lambda event: event.line), all(len(some) <= 2 * _MOST_HITS for some in by_sign)
