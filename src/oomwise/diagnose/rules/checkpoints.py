"""`retained-checkpoint` and `resume-peak`: a loaded checkpoint costs memory that a fresh run would not need."""

import ast
import re
from collections.abc import Iterator

from oomwise._sizes import format_size
from oomwise.diagnose.findings import Finding, Result
from oomwise.diagnose.subject import Subject, footprint, highest
from oomwise.diagnose.wording import as_expression, count
from oomwise.evidence.records import HOST, Checkpoint, Level


def _checkpoints(subject: Subject) -> list[Checkpoint]:
    return list({record.number: record for record in subject.process.all(Checkpoint)}.values())


def diagnose_retained(subject: Subject) -> Iterator[Result]:
    # Without training after it, a checkpoint is only in the way if memory ran out.
    kept = [one for one in _checkpoints(subject) if one.holders and (one.steps_retained or subject.death)]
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
        f"# Or never hold it, in place of the load and its load_state_dict calls:\n# {_streaming(record)[1]}",
    )


def _variable(path: str, assigned: str | None) -> str:
    """The whole checkpoint's variable, for the path of a part of it."""
    name = re.sub(r"\[.*", "", as_expression(path))
    is_same_attribute = assigned is not None and assigned.rpartition(".")[2] == name.rpartition(".")[2]
    return assigned if assigned and is_same_attribute else name


def diagnose_peak(subject: Subject) -> Iterator[Result]:
    records, death = _checkpoints(subject), subject.death
    if death and death.phase == "load" and records and records[-1].step == death.steps_done:
        record = records[-1]
        before = footprint(death.device, record.before.get(death.device))
        rise_bytes = death.needed_bytes - before
        size_bytes = min(rise_bytes, record.file_bytes or 0)
        evidence = [f"Memory went from {format_size(before)} to over {format_size(death.needed_bytes)} while loading."]
        # The phase lasts until the next forward pass, so what came after the load may be what rose.
        if record.file_bytes and subject.matters(death.device, record.file_bytes) and 2 * size_bytes >= rise_bytes:
            evidence.append(f"The file is {format_size(record.file_bytes)}, and `torch.load` holds all of it at once.")
            summary = "Memory ran out while a checkpoint was loaded beside the state that it replaces."
            yield _peak_finding(subject, record, death.device, max(size_bytes, 0) or None, summary, evidence)
        return
    excesses = [
        (_excess(subject, record, device), device, record)
        for record in records
        if record.resumes_optimizer and subject.steps
        for device in record.loaded_bytes
    ]
    if not excesses:
        return
    size_bytes, device, record = max(excesses, key=lambda entry: entry[0])
    if subject.matters(device, size_bytes):
        summary = f"Loading the checkpoint needs {format_size(size_bytes)} more than training does."
        evidence = [
            f"`torch.load` returned {format_size(record.loaded_bytes[device])} beside the state that it replaces.",
            f"Memory peaked at {format_size(footprint(device, record.peak.get(device)))} while loading.",
        ]
        yield _peak_finding(subject, record, device, size_bytes, summary, evidence)


def _excess(subject: Subject, record: Checkpoint, device: str) -> int:
    """Both gauges must agree: the host's heap may stay large after the load, or may have been large before it."""
    peak = record.peak.get(device, Level(None, None))
    usages = [block.memory[device] for block in subject.steps if device in block.memory]
    excesses = [record.loaded_bytes[device]]
    if peak.allocated and (training := max((usage.peak or 0 for usage in usages), default=0)):
        excesses.append(peak.allocated - training)
    else:
        excesses.append(footprint(device, peak) - highest(device, subject.steps))
    if earlier := highest(device, [block for block in subject.steps if block.step <= record.step]):
        excesses.append(footprint(device, peak) - earlier)
    return min(excesses)


def _peak_finding(
    subject: Subject, record: Checkpoint, device: str, size_bytes: int | None, summary: str, evidence: list[str]
) -> Finding:
    return Finding(
        cause="resume-peak",
        where=subject.where(device),
        bytes=size_bytes,
        holder=record.holders[0].path if record.holders else record.variable,
        location=record.location,
        step=record.step or None,
        summary=summary,
        evidence=evidence,
        fix=_peak_fix(record),
    )


def _peak_fix(record: Checkpoint) -> str:
    places, call = _streaming(record)
    if places:
        return f"# Stream it into place. Replace {places} with:\nimport oomwise; {call}"
    if record.statement is None:
        return f"# For Trainer, run with --protect, which streams it. In a loop of your own:\nimport oomwise; {call}"
    return (
        f"# Stream it into place, in place of {record.location} and its load_state_dict calls:\nimport oomwise; {call}"
    )


def _streaming(record: Checkpoint) -> tuple[str, str]:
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
