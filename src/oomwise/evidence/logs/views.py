"""A log's lines as one string to search, with the way back from a match to its line."""

import bisect
import itertools
import re
from collections.abc import Iterator, Sequence

from oomwise._base.oom_messages import squeeze
from oomwise.evidence.logs.lines import Line

_STREAM_END = "\0"


def unsqueezed_start(text: str, squeezed_length: int) -> str:
    """The start of `text` that squeezes to so many characters."""
    end = bisect.bisect_right(range(len(text) + 1), squeezed_length, key=lambda end: len(squeeze(text[:end])))
    return text[: end - 1]


class View:
    """`parts[i]` stands for the line numbered `numbers[i]`."""

    def __init__(self, parts: Sequence[str], numbers: Sequence[int]) -> None:
        self.text = "".join(parts)
        self.numbers = numbers
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    def locate(self, offset: int) -> tuple[int, int]:
        """The index of the part that holds `offset`, and how far into it that is."""
        index = bisect.bisect_right(self._starts, offset) - 1
        return index, offset - self._starts[index]

    def find(self, pattern: str) -> Iterator[tuple[int, re.Match[str]]]:
        """Each match with the number of its first line."""
        for match in re.finditer(pattern, self.text, re.MULTILINE):
            yield self.numbers[self.locate(match.start())[0]], match

    def after(self, offset: int, most: int) -> str:
        return self.text[offset : offset + most].partition(_STREAM_END)[0]


class Views:
    """`squeezed` and `bodies` keep each process's lines together, however the processes were interleaved."""

    def __init__(self, lines: list[Line]) -> None:
        self.lines = lines
        order = sorted(range(len(lines)), key=lambda number: lines[number].stream)
        parts = [squeeze(lines[number].body) for number in order]
        for index, (one, other) in enumerate(itertools.pairwise(order)):
            if lines[one].stream != lines[other].stream:
                parts[index] += _STREAM_END
        self.squeezed = View(parts, order)
        self.bodies = View([f"{lines[number].body}\n" for number in order], order)
        self.lowered = View([f"{line.text.lower()}\n" for line in lines], range(len(lines)))

    def stream_before(self, index: int) -> Iterator[Line]:
        """Backwards from the part `index` of `squeezed` or `bodies`, itself included."""
        order = self.squeezed.numbers
        stream = self.lines[order[index]].stream
        return itertools.takewhile(
            lambda line: line.stream == stream, (self.lines[order[i]] for i in range(index, -1, -1))
        )
