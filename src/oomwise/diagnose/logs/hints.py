"""Causes that the rest of the log suggests, and that only a recording can prove."""

from collections.abc import Iterator

from oomwise._base.sizes import GIB, format_size
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.logs.advice import rerun
from oomwise.diagnose.logs.failure_context import FailureContext
from oomwise.diagnose.logs.logits import factor_request

# Where the job's own memory is what ran out, so that it matters what filled it.
_OWN_CAUSES = ("device-full", "fragmentation", "memory-cap", "undetermined", "host-killed", "host-alloc-failed")
_ABSURD_REQUEST_BYTES = 1024 * GIB
_FEWEST_SIBLINGS = 2
_SIBLING_SPREAD = 1.25

_Hint = tuple[str, str, str]


def _ranks_on_one_gpu(scene: FailureContext, cause: str) -> Iterator[_Hint]:
    details = scene.event.details
    sizes = details.listed_bytes
    are_alike = len(sizes) >= _FEWEST_SIBLINGS and max(sizes) <= _SIBLING_SPREAD * min(sizes)
    is_distributed = scene.rank is not None or scene.setup.launcher is not None
    if cause == "other-process" and details.device_index == 0 and is_distributed and (scene.rank or are_alike):
        sign = (
            f"{len(sizes)} processes of about one size share GPU 0" if are_alike else f"Rank {scene.rank} is on GPU 0"
        )
        cure = "Call torch.cuda.set_device(local_rank) first, and give torch.load a map_location."
        yield "ranks-on-one-gpu", f"{sign}, so the other processes may be this job's own ranks.", cure


def _logits(scene: FailureContext) -> Iterator[_Hint]:
    if factors := factor_request(scene):
        product = f"{factors.tokens:,} tokens × a vocabulary of {factors.vocabulary:,} × {factors.value_bytes} bytes"
        summary = f"The {format_size(scene.event.figures.requested or 0)} request matches {product}: the logits."
        yield "large-logits", summary, "Compute the loss in chunks of tokens, or put fewer tokens in each step."


def _history(scene: FailureContext, failure: Finding) -> Iterator[_Hint]:
    if scene.trial and scene.has_earlier_trials:
        noun = scene.trial.noun
        summary = f"It failed in {noun} {scene.trial.number}, so earlier {noun}s are the suspect: they may still hold "
        summary += "their models, unless this one simply has larger settings."
        yield "trial-leak", summary, f"Give each {noun} a process of its own: oomwise.isolated(function)"
    if scene.was_just_resumed:
        summary = (
            "It failed just after a checkpoint was loaded, and the loaded copy may still be alive beside the model."
        )
        yield "resume-peak", summary, "Stream it: oomwise.load_checkpoint(path, model=model, optimizer=optimizer)"
    if scene.passes_through(r":(?:nested_concat|\w*pad_and_concatenate)$"):
        summary = "It failed while joining the outputs of all evaluation batches."
        yield "eval-accumulation", summary, "Reduce each batch's logits first, with preprocess_logits_for_metrics."
    elif scene.phase == "optimizer" and not scene.ran_long:
        summary = "It failed inside the optimizer, which makes its state and temporaries in its first step."
        yield "optimizer-step", summary, "Use foreach=False, or an optimizer with less state."
    elif scene.ran_long and scene.phase not in ("evaluation", "save", "load") and failure.cause != "fragmentation":
        fits = f"Memory sufficed until {scene.distance}"
        if scene.event.sign.name == "worker":
            summary = f"{fits}, so the workers may have been slowly copying the dataset."
            yield "worker-copy-on-write", summary, "Keep its records in one buffer: records = oomwise.share(records)"
        elif failure.where == "host":
            yield "leak", f"{fits}, so something may grow with each step.", "Keep numbers, with .item(), not tensors."
        else:
            summary = f"{fits}, so either this batch was unusually large or something grows with each step."
            yield (
                "long-batch",
                summary,
                "If it fails at the same step each time, use `oomwise run --protect` or oomwise.Guard.",
            )


def find_hints(scene: FailureContext, failure: Finding) -> Iterator[Finding]:
    hints = list(_ranks_on_one_gpu(scene, failure.cause))
    is_absurd = (scene.event.figures.requested or 0) >= _ABSURD_REQUEST_BYTES
    if failure.cause in _OWN_CAUSES and failure.confidence != "possible" and not is_absurd:
        hints += _history(scene, failure)
    if failure.cause in (*_OWN_CAUSES, "oversized-request"):
        hints += _logits(scene)
    for cause, summary, cure in hints:
        yield Finding(
            cause=cause,
            where=failure.where,
            confidence="possible",
            step=scene.step,
            rank=scene.rank,
            summary=summary,
            fix=f"# {cure}\n{rerun(scene, 'To settle it')}",
        )
