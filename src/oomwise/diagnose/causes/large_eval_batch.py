"""Evaluation gives the model far more at once than training does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from oomwise._base.sizes import format_size
from oomwise._base.wording import describe_shape
from oomwise.diagnose import remedies
from oomwise.diagnose.cause import AtDeath, Cause
from oomwise.diagnose.findings import Result

if TYPE_CHECKING:
    from oomwise.diagnose.recording.growth import Growth
    from oomwise.diagnose.recording.process_view import ProcessView
    from oomwise.evidence.records import Batch

# With no graph to keep, evaluation usually fits about twice the training batch, and scripts count on that.
_SMALLEST_RATIO = 3


def _elements(batch: Batch) -> int:
    return max(map(math.prod, batch.inputs.values()), default=0)


def _from_recording(view: ProcessView, growths: list[Growth]) -> Iterator[Result]:
    death = view.death
    training = max((one for one in view.batches if not one.evaluation), key=_elements, default=None)
    evaluation = max((one for one in view.batches if one.evaluation), key=_elements, default=None)
    if not (death and death.phase == "evaluation" and death.steps_done and training and evaluation):
        return
    name = max(evaluation.inputs, key=lambda name: math.prod(evaluation.inputs[name]), default="")
    shape, usual = evaluation.inputs.get(name), training.inputs.get(name)
    # A batch that only follows others of its size is not what has changed.
    is_first_of_its_size = not any(block.last >= evaluation.index for block in view.passes[:-1])
    has_gradients_on = any(not record.used for record in view.grad_passes)
    if not (shape and usual and is_first_of_its_size) or has_gradients_on or shape[0] < _SMALLEST_RATIO * usual[0]:
        return
    training_bytes = view.training_peak(death.device, death.steps_done)
    yield CAUSE.finding(
        view.where(death.device),
        f"The model gets {shape[0]:,} rows at once in evaluation, and only {usual[0]:,} in training.",
        remedies.smaller_evaluation(view.setup._replace(evaluation_location=evaluation.location), usual[0]),
        bytes=max(0, death.needed_bytes - training_bytes) or None,
        location=evaluation.location,
        step=death.steps_done,
        evidence=[
            f"`{name}` is {describe_shape(shape)}, against {describe_shape(usual)}.",
            f"It needed over {format_size(death.needed_bytes)}, and training peaks at {format_size(training_bytes)}.",
        ],
    )


CAUSE = Cause(
    name="large-eval-batch",
    precedence=81,
    at_death=AtDeath.IMMEDIATE,
    is_one_off=True,
    supersedes=("oversized-request",),
    shown_at="step",
    from_recording=_from_recording,
)
