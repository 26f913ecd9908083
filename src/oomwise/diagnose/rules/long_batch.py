"""`long-batch`: one input, far larger than the usual ones, sets the peak."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from oomwise._base.devices import HOST
from oomwise._base.sizes import format_size
from oomwise._base.wording import count, describe_shape
from oomwise.diagnose.findings import Finding, Result
from oomwise.diagnose.recording.process_view import ProcessView, highest
from oomwise.evidence.records import Batch, Shapes, StepBlock

_FEWEST_USUAL_BATCHES = 3
# Times the 90th percentile. Where lengths vary anyway, their tail is ordinary.
_OUTLIER_RATIO = 2.0
_OUTLIER_RATIO_WHEN_FIXED = 1.5
_FATAL_RATIO = 1.2
_SMALLEST_SHARE_OF_PEAK = 0.2
_CURES = """\
# With the same gradients: run with --protect, or use oomwise.Guard(model).backward(loss_fn, batch)
# With other batches: DataLoader(data, batch_sampler=oomwise.BudgetSampler(lengths, max_tokens=...))
"""


@dataclass(frozen=True)
class _Usual:
    shape: list[int]
    outlier_elements: float


class _Inputs:
    """What is usual for each input of one series."""

    def __init__(self, blocks: list[StepBlock]) -> None:
        seen: dict[str, list[list[int]]] = {}
        for block in blocks:
            if block.first == block.last:  # a longer block gives only its largest
                for name, shape in block.inputs.items():
                    seen.setdefault(name, []).append(shape)
        self.usual: dict[str, _Usual] = {}
        for name, shapes in seen.items():
            if len(shapes) >= _FEWEST_USUAL_BATCHES:
                shapes.sort(key=math.prod)
                median, high = shapes[len(shapes) // 2], math.prod(shapes[(len(shapes) - 1) * 9 // 10])
                is_fixed = high <= 1.1 * math.prod(median)
                self.usual[name] = _Usual(median, high * (_OUTLIER_RATIO_WHEN_FIXED if is_fixed else _OUTLIER_RATIO))

    def is_outlier(self, inputs: Shapes) -> bool:
        return any(math.prod(inputs.get(name, [0])) >= max(1, one.outlier_elements) for name, one in self.usual.items())

    def most_unusual(self, inputs: Shapes) -> tuple[str, float] | None:
        """The first of the inputs that grew the most: ids come before the masks that share their shape."""
        ratios = [
            (name, math.prod(shape) / max(1, math.prod(self.usual[name].shape)))
            for name, shape in inputs.items()
            if name in self.usual
        ]
        return max(ratios, key=lambda entry: entry[1], default=None)


def diagnose(subject: ProcessView) -> Iterator[Result]:
    fatal = _fatal(subject, must_be_outlier=True)
    if fatal:
        yield fatal
        return
    for blocks in (subject.steps, subject.passes):
        inputs = _Inputs(blocks)
        outliers = [block for block in blocks if inputs.is_outlier(block.inputs)]
        if outliers:
            yield from _spike(subject, blocks, inputs, outliers)


def diagnose_unexplained_death(subject: ProcessView) -> Iterator[Result]:
    """Close to the limit, a batch need not be an outlier to be one too many."""
    if finding := _fatal(subject, must_be_outlier=False):
        finding.confidence = "likely"
        yield finding


def _spike(
    subject: ProcessView, blocks: list[StepBlock], inputs: _Inputs, outliers: list[StepBlock]
) -> Iterator[Result]:
    ordinary = [block for block in blocks if not inputs.is_outlier(block.inputs)]
    others = subject.steps if blocks is subject.passes else []
    excesses = {device: _excess(device, outliers, ordinary + others) for device in subject.devices}
    device = max(excesses, key=excesses.__getitem__)
    size_bytes = excesses[device]
    if not subject.matters(device, size_bytes) or size_bytes < _SMALLEST_SHARE_OF_PEAK * subject.peak(device):
        return
    worst = max(outliers, key=lambda block: (_allocated_peak(device, [block]), highest(device, [block])))
    index = worst.inputs_at or worst.last
    batches = [batch for batch in subject.process.all(Batch) if batch.evaluation == worst.evaluation]
    announced = next((batch for batch in reversed(batches) if batch.index <= index), Batch(0, 0, {}))
    batch = replace(announced, step=worst.step, index=index, inputs=worst.inputs, evaluation=worst.evaluation)
    finding = _finding(subject, device, batch, inputs, ordinary, size_bytes)
    finding.summary += f" It adds {format_size(size_bytes)} to the peak."
    peak = highest(device, outliers)
    finding.evidence += [
        f"Memory peaked at {format_size(peak)}, against {format_size(peak - size_bytes)} for ordinary batches.",
        f"{count(len(outliers), 'batch')} of {blocks[-1].last:,} stood out like this.",
    ]
    yield finding


def _allocated_peak(device: str, blocks: list[StepBlock]) -> int:
    return max((block.memory[device].peak or 0 for block in blocks if device in block.memory), default=0)


def _excess(device: str, outliers: list[StepBlock], ordinary: list[StepBlock]) -> int:
    """The host's heap stays large after a spike, so there only the steps before it compare."""
    in_use = _allocated_peak(device, outliers) - _allocated_peak(device, ordinary)
    earlier = [block for block in ordinary if block.time < outliers[0].time]
    if device != HOST or not earlier:
        return in_use
    resident = highest(device, outliers) - highest(device, earlier)
    floors = [block.memory[device].floor or 0 for block in (earlier[-1], outliers[-1]) if device in block.memory]
    leaked_since = max(0, floors[-1] - floors[0] - max(in_use, 0) // 2) if floors and all(floors) else 0
    return resident - leaked_since


def _fatal(subject: ProcessView, must_be_outlier: bool) -> Finding | None:
    death, batch = subject.death, subject.process.last(Batch)
    if death is None or batch is None:
        return None
    blocks = subject.passes if batch.evaluation else subject.steps
    if not blocks or blocks[-1].last >= batch.index or batch.step != death.steps_done:
        return None
    inputs = _Inputs(blocks)
    unusual = inputs.most_unusual(batch.inputs)
    if unusual is None or unusual[1] < _FATAL_RATIO or (must_be_outlier and not inputs.is_outlier(batch.inputs)):
        return None
    ordinary = [block for block in blocks if not inputs.is_outlier(block.inputs)]
    usual_peak = highest(death.device, ordinary)
    finding = _finding(subject, death.device, batch, inputs, ordinary, max(0, death.needed_bytes - usual_peak) or None)
    finding.summary += " Memory ran out on it."
    finding.evidence.append(
        f"It needed over {format_size(death.needed_bytes)}; ordinary batches peaked at {format_size(usual_peak)}."
    )
    return finding


def _finding(
    subject: ProcessView, device: str, batch: Batch, inputs: _Inputs, ordinary: list[StepBlock], size_bytes: int | None
) -> Finding:
    name, ratio = inputs.most_unusual(batch.inputs) or ("", 0)
    shape, usual = batch.inputs[name], inputs.usual[name].shape
    variable = _as_the_caller_wrote_it(name, batch)
    when = (
        f"An evaluation batch after step {batch.step:,}" if batch.evaluation else f"The batch of step {batch.index:,}"
    )
    return Finding(
        cause="long-batch",
        where=subject.where(device),
        bytes=size_bytes,
        holder=variable,
        location=batch.location,
        step=(batch.step or None) if batch.evaluation else batch.index,
        summary=f"{when} is {ratio:,.1f} times the usual size.",
        evidence=[f"`{variable}` has shape {describe_shape(shape)}; the usual shape is {describe_shape(usual)}."],
        fix=_CURES + _fix(variable, _caps(name, shape, usual, ordinary)),
    )


def _as_the_caller_wrote_it(name: str, batch: Batch) -> str:
    for parameter, variable in batch.arguments.items():
        if name == parameter or name.startswith((f"{parameter}[", f"{parameter}.")):
            return variable + name.removeprefix(parameter)
    return name


def _caps(name: str, shape: list[int], usual: list[int], ordinary: list[StepBlock]) -> dict[int, int]:
    """For each dimension that is larger than in any ordinary batch, the largest ordinary size."""
    shapes = [block.inputs[name] for block in ordinary if len(block.inputs.get(name, ())) == len(shape)] or [usual]
    largest = [max(sizes) for sizes in zip(*shapes, strict=False)]
    return {axis: cap for axis, (cap, size) in enumerate(zip(largest, shape, strict=False)) if cap < size}


def _fix(variable: str, caps: dict[int, int]) -> str:
    if "input_ids" in variable and 1 in caps:
        return (
            f"# With other data: cut samples to the {caps[1]} tokens of ordinary batches, or filter them out\n"
            "# (in sentence-transformers, set model.max_seq_length):\n"
            f"tokenizer(texts, truncation=True, max_length={caps[1]})"
        )
    advice = "# With other data: resize, split or filter out such samples where they are loaded"
    if not caps:
        return f"{advice}, or batch them by size."
    cut = ", ".join(f":{caps.get(axis, '')}" for axis in range(max(caps) + 1))
    variable = variable.rpartition(": ")[2]
    if sequence := re.fullmatch(r"(.+)\[\d+\]", variable):
        code = f"{sequence[1]} = [item[{cut}] for item in {sequence[1]}]"
    else:
        code = f"{variable} = {variable}[{cut}]"
    return f"{advice}.\n# To crop them to the ordinary size instead (targets too), before the model is called:\n{code}"
