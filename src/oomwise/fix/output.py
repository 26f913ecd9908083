"""Reduces what a job prints to its results: without times, memory figures, progress bars and tracebacks."""

import re
from collections.abc import Iterable

_NUMBER = r"\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?"
_CLOCK = r"\d{4}-\d\d-\d\d[T ]?|\d+:\d\d:\d\d(?:[.,]\d+)?"
_WITH_UNIT = rf"{_NUMBER} ?(?:[mµn]?s|secs?|seconds|min|minutes|h|\w+/s(?:ec)?|s/\w+|[KMG]i?B)\b"
_TIME_LABELS = r"time|elapsed|runtime|duration|took|per_second|throughput|speed|fps|(?<![a-z])eta"
_LABELS = rf"{_TIME_LABELS}|mem(?:ory)?|allocated|reserved|vram|rss"
_AFTER_LABEL = rf"(?:{_LABELS})(?:[ _]us(?:ed|age))?(?:\W{{1,2}}(?:[KMG]i?B|m?s)\b)?\W{{1,4}}(?:{_CLOCK}|{_NUMBER})"
_VARIES = re.compile(rf"{_CLOCK}|{_AFTER_LABEL}|{_WITH_UNIT}|\btmp\w{{8}}\b|\b0x[0-9a-f]{{8,}}", re.IGNORECASE)
# What PyTorch prints after a tensor's values.
_TENSOR_DETAILS = re.compile(r",\s+(?:grad_fn=<[^>]*>|device='[^']*'|requires_grad=True)")
_PROGRESS_BAR = re.compile(r"\r|\d%\||it/s")
# Scripts that use `logging` print their metrics to standard error, among what is no result.
_DECIMAL = re.compile(r"(?<![\w.])\d+\.\d+(?![\d.])")
_NO_RESULT = re.compile(r"^\s|\.py\b|oomwise|Warning|Error")
_TRACEBACK = "Traceback (most recent call last)"
_ERROR = re.compile(r"^(?:\[\w+\]: )?([\w.]*(?:Error|Exception)\b.*)", re.MULTILINE)
_WORD = re.compile(r"[^\s,=:]+")
_LONGEST_ERROR = 200

# A kind of line, and the position of a word in it.
Slot = tuple[str, int]


def printed_results(stdout: str, stderr: str) -> list[str]:
    def lines(text: str) -> Iterable[str]:
        ended = (line.removesuffix("\r") for line in _TENSOR_DETAILS.sub("", text).split("\n"))
        return (_VARIES.sub("…", line) for line in ended if line and not _PROGRESS_BAR.search(line))

    logged = lines(stderr.partition(_TRACEBACK)[0])
    return [*lines(stdout), *(line for line in logged if _DECIMAL.search(line) and not _NO_RESULT.search(line))]


def last_error(stderr: str) -> str:
    """Returns the error that ended the first traceback, or else the last line. A launcher adds errors of its own."""
    first = _ERROR.search(stderr, max(0, stderr.find(_TRACEBACK))) if _TRACEBACK in stderr else None
    return (first[1] if first else stderr.strip().rpartition("\n")[2])[:_LONGEST_ERROR]


def _kind_of(line: str) -> str:
    return _WORD.sub(lambda word: "#" if re.search(r"\d", word[0]) else word[0], line)


def varying_slots(one: list[str], other: list[str]) -> set[Slot]:
    """Returns where two runs of the same script print different figures."""
    by_kind: dict[str, tuple[list[str], list[str]]] = {}
    for side, lines in enumerate((one, other)):
        for line in lines:
            by_kind.setdefault(_kind_of(line), ([], []))[side].append(line)
    slots = set()
    for kind, sides in by_kind.items():
        rows = [[_WORD.findall(line) for line in lines[: min(map(len, sides))]] for lines in sides]
        columns = zip(*(zip(*own, strict=True) for own in rows), strict=True)
        slots |= {(kind, index) for index, (ours, theirs) in enumerate(columns) if sorted(ours) != sorted(theirs)}
    return slots


def without_slots(line: str, slots: set[Slot]) -> str:
    kind, positions = _kind_of(line), iter(range(len(line)))
    return _WORD.sub(lambda word: "…" if (kind, next(positions)) in slots else word[0], line)
