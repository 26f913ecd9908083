"""Reads a training log: skims it, cleans the parts that matter, and finds its errors and clues."""

import io
import itertools
import re
from collections.abc import Iterator

from oomwise._base.errors import OomwiseError
from oomwise.evidence.logs import clues, notebooks
from oomwise.evidence.logs.events import find_events
from oomwise.evidence.logs.excerpts import BLOCK_BYTES, excerpts
from oomwise.evidence.logs.lines import clean_lines
from oomwise.evidence.logs.log import ParsedLog
from oomwise.evidence.logs.tracebacks import EXCEPTION
from oomwise.evidence.logs.views import Views
from oomwise.evidence.sources import Source


def _blocks(source: Source) -> tuple[Iterator[bytes], str]:
    """With their encoding."""
    blocks = iter(lambda: source.stream.read(BLOCK_BYTES), b"")
    start = list(itertools.islice(blocks, 1))
    if notebooks.may_be_notebook(b"".join(start).decode(source.encoding, "replace")):
        start += itertools.islice(blocks, notebooks.LARGEST_BYTES // BLOCK_BYTES)
        output = notebooks.notebook_output(b"".join(start).decode(source.encoding, "replace"))
        if output is not None:
            if not output.strip():
                raise OomwiseError(f"{source.name} is a notebook with no output: save it after the error shows")
            stream = io.BytesIO(output.encode(errors="replace"))
            return iter(lambda: stream.read(BLOCK_BYTES), b""), "utf-8"
    return itertools.chain(start, blocks), source.encoding


def read_log(source: Source) -> ParsedLog:
    blocks, encoding = _blocks(source)
    parts = excerpts(blocks, encoding)
    views = Views([line for part in parts for line in clean_lines(part.decode(encoding, "replace"))])
    events, has_all_events = find_events(views)
    if source.is_cut and not any(event.sign.where for event in events):
        raise source.cut_error()
    if not views.lines:
        raise OomwiseError(f"{source.name} holds no text: pass the run's log, with its standard error")
    exceptions = sorted((number, match[1]) for number, match in views.bodies.find(f"^{EXCEPTION}"))
    return ParsedLog(
        events=events,
        progress=clues.find_progress(views),
        trials=list(clues.find_trials(views)),
        resumes=list(clues.find_resumes(views)),
        loss_lines=clues.find_loss_lines(views),
        blames=clues.find_blames(views),
        setup=clues.read_setup(views),
        last_exception=exceptions[-1][1] if exceptions else None,
        mentions_oom=any(words in views.squeezed.text for words in ("outofmemory", "triedtoallocate"))
        or re.search(r"oom\b(?<!\woom)", views.lowered.text) is not None,
        is_whole=len(parts) == 1 and has_all_events,
        is_cut=source.is_cut,
    )
