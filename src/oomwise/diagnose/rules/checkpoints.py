"""`retained-checkpoint`: a checkpoint stays in memory after the model has copied it."""

import ast
import re
from collections.abc import Iterator

from oomwise._base.devices import HOST
from oomwise._base.sizes import format_size
from oomwise._base.wording import as_expression, count
from oomwise.diagnose.findings import Finding, Result
from oomwise.diagnose.recording.process_view import ProcessView
from oomwise.evidence.records import Checkpoint


def diagnose(subject: ProcessView) -> Iterator[Result]:
    # Without training after it, a checkpoint is only in the way if memory ran out.
    kept = [one for one in subject.process.checkpoints if one.holders and (one.steps_retained or subject.death)]
    if not kept:
        return
    record = max(kept, key=lambda one: max(one.retained.values(), default=0))
    device, size_bytes = max(record.retained.items(), key=lambda entry: entry[1], default=(HOST, 0))
    holder = record.holders[0].path
    summary = f"`{holder}` still holds {format_size(size_bytes)} of a checkpoint that the model has already copied."
    if not subject.matters(device, size_bytes):
        yield summary
        return
    loaded_bytes = record.loaded_bytes.get(device, 0)
    since = f"{count(record.steps_retained, 'step')} later" if record.steps_retained else "at the next forward pass"
    when = f"after step {record.step:,}" if record.step else "before the first step"
    evidence = [f"It was loaded {when}, and was still there, unused, {since}."]
    if record.resumes_optimizer and size_bytes < 0.9 * loaded_bytes:
        evidence.append(
            f"The rest of the {format_size(loaded_bytes)} loaded is freed, or is the optimizer's live state."
        )
    evidence += fresh_run_evidence(subject, device)
    names = dict.fromkeys(_variable(one.path, record.variable) for one in record.holders)
    yield Finding(
        cause="retained-checkpoint",
        where=subject.where(device),
        bytes=size_bytes,
        holder=holder,
        location=record.location,
        step=record.step or None,
        summary=summary,
        evidence=evidence,
        fix=f"# After its last use, below {record.location}:\ndel {', '.join(names)}\n"
        f"# Or never hold it, in place of the load and its load_state_dict calls:\n# {streaming_call(record)[1]}",
    )


def fresh_run_evidence(subject: ProcessView, device: str) -> list[str]:
    peak_bytes = subject.fresh_peak(device)
    return [f"This run resumed; the fresh run before it peaked at {format_size(peak_bytes)}."] if peak_bytes else []


def _variable(path: str, assigned: str | None) -> str:
    """The whole checkpoint's variable, for the path of a part of it."""
    name = re.sub(r"\[.*", "", as_expression(path))
    is_same_attribute = assigned is not None and assigned.rpartition(".")[2] == name.rpartition(".")[2]
    return assigned if assigned and is_same_attribute else name


def streaming_call(record: Checkpoint) -> tuple[str, str]:
    """The user's lines that one `load_checkpoint` replaces, and that call. No lines, if they are not understood."""
    try:
        loading = ast.parse(record.statement or "").body[0]
        if not (isinstance(loading, ast.Assign) and isinstance(loading.value, ast.Call) and record.restores):
            raise ValueError(record.statement)
        arguments = [ast.unparse(loading.value.args[0])]
        options = {key: False for key in ("weights_only", "strict") if f"{key}=False" in _statements(record)}
        arguments += [repr(options)] * bool(options) + [_as_keyword(site.statement) for site in record.restores]
    except (SyntaxError, ValueError, IndexError):
        return "", "rest = oomwise.load_checkpoint(path, model=model, optimizer=optimizer)"
    lines = ", ".join(site.location.rpartition(":")[2] for site in record.restores)
    places = f"{record.location}, and line{'s' * (len(record.restores) > 1)} {lines},"
    return places, f"{record.variable} = oomwise.load_checkpoint({', '.join(arguments)})"


def _statements(record: Checkpoint) -> str:
    return " ".join([record.statement or "", *(site.statement for site in record.restores)])


def _as_keyword(statement: str) -> str:
    """`optimizer=adam` for `adam.load_state_dict(saved['optimizer'])`."""
    call = re.fullmatch(r"([\w.]+)\.load_state_dict\([\w.]+(?:\['(\w+)'\])?(?:, strict=\w+)?\)", statement)
    if call is None:
        raise ValueError(statement)
    return f"{call[2] or 'model'}={call[1]}"
