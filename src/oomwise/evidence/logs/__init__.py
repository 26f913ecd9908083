"""Reads a training log: skims it, cleans the parts that matter, and finds its errors and their context."""

import functools
import io
import itertools
from collections.abc import Iterator

from oomwise._base.errors import OomwiseError
from oomwise._base.oom_messages import mentions_oom
from oomwise.evidence.logs import job_context, notebooks
from oomwise.evidence.logs.cleaning import clean_lines
from oomwise.evidence.logs.errors import find_errors
from oomwise.evidence.logs.parsed_log import ParsedLog
from oomwise.evidence.logs.search import SearchableLog
from oomwise.evidence.logs.skimming import BLOCK_BYTES, skim
from oomwise.evidence.logs.tracebacks import EXCEPTION
from oomwise.evidence.oom_figures import OomFigures
from oomwise.evidence.sources import Source, decode_text


def _read_blocks(source: Source) -> Iterator[bytes]:
    """Returns the log in blocks. For a notebook, that is only its output."""
    blocks = iter(functools.partial(source.stream.read, BLOCK_BYTES), b"")
    start = list(itertools.islice(blocks, 1))
    if notebooks.may_be_notebook("".join(decode_text(start))):
        start += itertools.islice(blocks, notebooks.LARGEST_BYTES // BLOCK_BYTES)
        is_complete = sum(map(len, start)) <= notebooks.LARGEST_BYTES
        if is_complete and (output := notebooks.notebook_output("".join(decode_text(start)))) is not None:
            if not output.strip():
                raise OomwiseError(f"{source.name} is a notebook with no output: save it while it shows the error")
            return iter(functools.partial(io.BytesIO(output.encode(errors="replace")).read, BLOCK_BYTES), b"")
    return itertools.chain(start, blocks)


def figures_in_error(text: str) -> OomFigures:
    """Returns the sizes that one error's message gives."""
    errors, _ = find_errors(SearchableLog(list(clean_lines(text))))
    return next((error.figures for error in errors if error.figures.requested), OomFigures())


def read_log(source: Source) -> ParsedLog:
    excerpts = skim(_read_blocks(source))
    lines = [line for text in decode_text(excerpts) for line in clean_lines(text)]
    has_all_lines = len(excerpts) == 1
    del excerpts  # several MiB, which need not be held beside the searchable copies
    log = SearchableLog(lines)
    errors, has_all_errors = find_errors(log)
    if source.is_cut and not any(error.sign.where for error in errors):
        raise source.cut_error()
    if not log.lines:
        raise OomwiseError(f"{source.name} holds no text: pass the run's log, including its standard error")
    exceptions = sorted((number, match[1]) for number, match in log.bodies.find(f"^{EXCEPTION}"))
    return ParsedLog(
        events=errors,
        progress=job_context.find_progress(log),
        trials=list(job_context.find_trials(log)),
        resumes=list(job_context.find_resumes(log)),
        loss_lines=job_context.find_loss_lines(log),
        blames=job_context.find_blamed_ranks(log),
        setup=job_context.read_setup(log),
        last_exception=exceptions[-1][1] if exceptions else None,
        mentions_oom=mentions_oom(log.squeezed.text, log.lowered.text),
        is_whole=has_all_lines and has_all_errors,
        is_cut=source.is_cut,
    )
