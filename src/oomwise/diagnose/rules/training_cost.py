"""`optimizer-step` and `large-logits`: the plain cost of training, which is a problem only at the limit."""

from collections.abc import Iterator

from oomwise._base.sizes import format_size
from oomwise.diagnose.findings import Finding, Result
from oomwise.diagnose.recording.process_view import ProcessView, highest
from oomwise.evidence.records import Batch, Model, Phase

_FLOAT_BYTES = 4
# The logits, their log-softmax, and the gradient of either.
_LOGIT_COPIES = 3
_SMALLEST_VOCABULARY = 1000
_LOGITS_SHARE = 0.3
_LOGITS_FIX = """\
# Run with --protect, or use oomwise.Guard(model).backward(loss_fn, batch), to split the batch when it must be.
# Or take the loss a slice at a time, so that the full logits never exist (hidden: tokens × width):
from torch.utils.checkpoint import checkpoint
part = lambda h, y: torch.nn.functional.cross_entropy(head(h), y, reduction="sum")
parts = zip(hidden.split(128), labels.split(128))
loss = sum(checkpoint(part, h, y, use_reentrant=False) for h, y in parts) / (labels != -100).sum()"""


def _peak_phase(subject: ProcessView, device: str) -> str | None:
    if death := subject.died_on(device):
        return death.phase
    return max(subject.steps, key=lambda block: highest(device, [block])).peak_phase if subject.steps else None


def diagnose_optimizer(subject: ProcessView, device: str) -> Iterator[Result]:
    models = subject.process.all(Model)
    if _peak_phase(subject, device) != "optimizer" or not models:
        return
    phase = next((phase for phase in reversed(subject.process.all(Phase)) if phase.optimizer), None)
    name = phase.optimizer if phase and phase.optimizer else "the optimizer"
    trainable_bytes = max(model.trainable_bytes for model in models)
    # Before its first step is over, the state is known only from the optimizer's kind.
    expected_bytes = 2 * trainable_bytes if "Adam" in name else trainable_bytes
    state_bytes = subject.roles(device).get("optimizer state") if subject.steps else None
    size_bytes, death = state_bytes or expected_bytes, subject.died_on(device)
    if not subject.matters(device, size_bytes):
        return
    yield Finding(
        cause="optimizer-step",
        where=subject.where(device),
        bytes=size_bytes,
        holder=f"{name}.state",
        location=phase.location if phase else None,
        step=death.steps_done + 1 if death else None,
        confidence="measured" if state_bytes else "likely",
        summary=f"Memory {'ran out' if death else 'peaks near the limit'} inside the step of {name}.",
        evidence=[
            f"Its state takes {'' if state_bytes else 'about '}{format_size(size_bytes)} for "
            f"{format_size(trainable_bytes)} of trainable weights, and is made at the first step."
        ],
        fix=(
            "# fused=True drops the step's temporaries. To drop the state too, which changes the training:\n"
            "optimizer = torch.optim.Adafactor(model.parameters())"
        ),
    )


def diagnose_logits(subject: ProcessView, device: str) -> Iterator[Result]:
    vocabulary = max((model.vocabulary or 0 for model in subject.process.all(Model)), default=0)
    batch = max(subject.process.all(Batch), key=lambda one: one.tokens or 0, default=None)
    death = subject.died_on(device)
    if vocabulary < _SMALLEST_VOCABULARY or batch is None or not batch.tokens:
        return
    logits_bytes = batch.tokens * vocabulary * _FLOAT_BYTES
    size_bytes = _LOGIT_COPIES * logits_bytes
    is_in_model = _peak_phase(subject, device) in ("forward", "backward", "evaluation")
    if is_in_model and size_bytes >= _LOGITS_SHARE * max(subject.peak(device), death.needed_bytes if death else 0):
        yield Finding(
            cause="large-logits",
            where=subject.where(device),
            bytes=size_bytes,
            location=death.location if death and death.location else batch.location,
            step=death.steps_done + 1 if death else None,
            confidence="likely",
            summary=f"The logits and the loss over them need about {format_size(size_bytes)}.",
            evidence=[
                f"{batch.tokens:,} tokens × a vocabulary of {vocabulary:,} is {format_size(logits_bytes)} in float32, "
                f"and the loss and its gradient make about {_LOGIT_COPIES} of those."
            ],
            fix=_LOGITS_FIX,
        )
