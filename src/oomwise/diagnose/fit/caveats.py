"""Lists all that a rehearsal guessed, skipped or could not confirm."""

from collections.abc import Iterator

from oomwise._base.sizes import MIB, format_size
from oomwise._base.wording import count, describe_shape
from oomwise.evidence.rehearsal import Rehearsal

# Features that say how a job is set up, and bring no kernel of their own.
_PLAIN_FEATURES = (
    "adopted",
    "host model",
    "several GPUs",
    "errors",
    "idle weights",
    "kept outputs",
    "plain kernels",
    "torch.compile",
    "low precision",
    "checkpointing",
)
_GUESSES = {
    "branch": "branches on a value that `fit` does not compute. It was given 1.0 for a loss, and 0 for anything else",
    "count": "reads a number that `fit` does not compute. If that decides a shape or a branch, the answer may be off",
    "size": "makes a tensor whose size depends on the data, so `fit` assumed the largest size it could have",
}
_NOTES = {
    "convolutions": "cuDNN takes workspaces for convolutions where there is room, and they are not counted.",
    "torch.compile": "The model was rehearsed without torch.compile, which changes its memory, mostly for the better.",
    "plain kernels": (
        "It ran with USE_HUB_KERNELS=NO. The fused kernels that transformers fetches on a GPU mostly need less."
    ),
    "errors": "The script caught an error from its model, so the work after that error is not counted.",
    "several GPUs": "The script names several GPUs, and all that it puts on them is counted on this one.",
    "host model": "The script runs a model whose weights it has left on the host, and those are not counted.",
    "adopted": "The script never moves its model to a GPU, so the model and its inputs were taken to be there.",
}
_PLACES_SHOWN = 4


def unconfirmed(rehearsal: Rehearsal) -> list[str]:
    return [feature for feature in rehearsal.features if feature not in _PLAIN_FEATURES]


def describe_caveats(rehearsal: Rehearsal) -> Iterator[str]:
    for kind, words in _GUESSES.items():
        for is_users in (True, False):
            places = [one.location for one in rehearsal.guesses if (one.kind, one.is_users) == (kind, is_users)]
            if places and (is_users or kind != "count"):
                more = f" and {len(places) - _PLACES_SHOWN} more" if len(places) > _PLACES_SHOWN else ""
                yield f"{', '.join(places[:_PLACES_SHOWN])}{more}: the script {words}."
    yield from _on_data(rehearsal)
    yield from _on_length(rehearsal)
    if features := unconfirmed(rehearsal):
        yield f"Unconfirmed: no real GPU run checks what it counts for {', '.join(features)}. Leave 5 to 10% spare."
    yield from (note for feature, note in _NOTES.items() if feature in rehearsal.features)


def _on_data(rehearsal: Rehearsal) -> Iterator[str]:
    shape = f" of {describe_shape(rehearsal.input_shapes[0])}" if rehearsal.input_shapes else ""
    scans = rehearsal.scans
    if not scans or any(scan.samples is None for scan in scans):
        source = "a dataset that does not show its lengths" if scans else "no DataLoader"
        yield f"It could not look for the longest batch, as the data comes from {source}. It judged a batch{shape}."
    for scan in scans:
        if scan.samples is not None and scan.seen < scan.samples:
            yield f"It could search only {scan.seen:,} of {scan.samples:,} samples: a longer batch may come."
        elif scan.is_varied:
            yield f"Lengths vary, so it judged the longest batch that the {count(scan.seen, 'sample')} can make."


def _on_length(rehearsal: Rehearsal) -> Iterator[str]:
    if not rehearsal.steps:
        yield "The script took no optimizer step, so it is judged on the peak of what it did."
    if rehearsal.ending == "steps":
        yield f"It stopped after {count(rehearsal.steps, 'step')}, before any later evaluation or saving."
    elif rehearsal.ending in ("time", "calls"):
        yield "The script went on too long, so only its start was rehearsed."
    elif rehearsal.ending == "upload":
        yield "It stopped where the script uploads to the Hugging Face Hub."
    if len(floors := rehearsal.floors) > 2 and (growth := floors[-1] - floors[-2]) >= MIB:
        is_varied = any(scan.is_varied for scan in rehearsal.scans)
        if not is_varied and floors[-2] - floors[-3] >= growth / 2:
            yield f"Each step keeps {format_size(growth)} more. If that goes on, a longer run needs more."
