"""The answer of `oomwise fit`."""

import dataclasses
from collections import Counter
from typing import Any

from oomwise._base.errors import OomwiseError
from oomwise._base.gc_pause import gc_paused
from oomwise._base.sizes import format_size
from oomwise._base.wording import describe_moment
from oomwise.diagnose.allocation import shapes_fix
from oomwise.diagnose.findings import Finding, Report
from oomwise.diagnose.fit.card_replay import CardReplay, largest_batch, live_at, replay_on_card, settings_of
from oomwise.diagnose.fit.caveats import caveats, unconfirmed
from oomwise.diagnose.remedies import Setup, remedies
from oomwise.diagnose.snapshots.cures import command_for
from oomwise.evidence.cards import CARDS, Card
from oomwise.evidence.rehearsal import Rehearsal

_MODULES_KEPT = 10
_SMALLEST_MODULE_SHARE = 0.001
_CARDS_SHOWN = 4


def explain_rehearsal(rehearsal: Rehearsal, program: str, card: Card | None, context_bytes: int) -> Report:
    _refuse_if_incomplete(rehearsal, program)
    capacity, settings = card and card.total_memory - context_bytes, settings_of(rehearsal)
    scales = not {"kept outputs", "errors"} & set(rehearsal.features)
    with gc_paused():
        unlimited = replay_on_card(rehearsal, None, settings)
        trial = (
            replay_on_card(rehearsal, capacity, settings)
            if capacity and unlimited.peak_reserved > capacity * (settings.fraction or 1)
            else unlimited
        )
        if trial.failure and (guess := next((one for one in rehearsal.guesses if one.kind == "size"), None)):
            raise OomwiseError(
                f"cannot tell: {guess.location} makes a tensor whose size depends on values, and at its largest it "
                "does not fit; try `oomwise run --simulate-gpu`, which computes them"
            )
        device = _describe(rehearsal, unlimited if trial.failure else trial, unlimited)
        device |= {"capacity": card and card.total_memory, "context": context_bytes}
        device["largest_batch"] = largest_batch(rehearsal, capacity, settings) if capacity and scales else None
        report = Report(out_of_memory=trial.failure is not None, devices={"0": device}, notes=list(caveats(rehearsal)))
        if trial.failure and capacity:
            report.figures, report.findings = trial.failure.to_dict(), [_finding(rehearsal, trial, device, capacity)]
    needs = f"{program} needs {format_size(device['peak_reserved'] + context_bytes)}"
    if card is None:
        names = [one.name for one in CARDS if one.total_memory >= device["peak_reserved"] + context_bytes][
            :_CARDS_SHOWN
        ]
        report.outcome = f"{needs}. " + (
            f"The smallest cards for it: {', '.join(names)}." if names else "No card has that."
        )
    else:
        report.outcome = (
            f"{needs}, and {card.name if card in CARDS else 'the card'} has {format_size(card.total_memory)}."
        )
    if trial.retries and not trial.failure:
        report.notes.insert(
            0, "It fits only because the allocator empties its cache and retries, which slows training."
        )
    return report


def _refuse_if_incomplete(rehearsal: Rehearsal, program: str) -> None:
    if rehearsal.ending == "refused":
        raise OomwiseError(rehearsal.problem)
    if rehearsal.ending == "unmodelled":
        raise OomwiseError(f"cannot tell: {rehearsal.problem}; try `oomwise run --simulate-gpu`, which computes it")
    if rehearsal.ending == "failed":
        after = " after reading values that a rehearsal cannot know" if rehearsal.guesses else ""
        raise OomwiseError(f"{program} failed{after}: {rehearsal.problem}; see more with --show-output")
    branch = next((guess for guess in rehearsal.guesses if guess.kind == "branch"), None)
    if branch and "idle weights" in rehearsal.features:
        raise OomwiseError(
            f"cannot tell: {branch.location} branches on values, and the path taken left most weights unused; "
            "try `oomwise run --simulate-gpu`, which computes them"
        )
    if not rehearsal.requests:
        raise OomwiseError(f"{program} ran no model and put nothing on a GPU: pass the training script and its options")


def _describe(rehearsal: Rehearsal, trial: CardReplay, unlimited: CardReplay) -> dict[str, Any]:
    roles: Counter[str] = Counter()
    modules: Counter[str] = Counter()
    for request in live_at(rehearsal, unlimited.peak_at):
        roles[request.role] += request.bytes
        if request.module and request.role == "activations":
            modules[request.module] += request.bytes
    least_bytes = _SMALLEST_MODULE_SHARE * unlimited.peak_allocated
    peak = rehearsal.requests[rehearsal.events[unlimited.peak_at] - 1]
    return {
        "peak_allocated": trial.peak_allocated,
        "peak_reserved": trial.peak_reserved,
        "final_allocated": None,
        "final_reserved": None,
        "roles": dict(roles.most_common()),
        "modules": {name: size for name, size in modules.most_common(_MODULES_KEPT) if size >= least_bytes},
        "peak_phase": peak.phase,
        "peak_step": peak.step,
        "batch_size": rehearsal.batch_size,
        "input_shape": rehearsal.input_shapes[0] if rehearsal.input_shapes else None,
        "unconfirmed": unconfirmed(rehearsal),
        "simulated": True,
    }


def _finding(rehearsal: Rehearsal, trial: CardReplay, device: dict[str, Any], capacity: int) -> Finding:
    request, settings = trial.failed_request, settings_of(rehearsal)
    assert request is not None
    features = rehearsal.features
    is_low_precision = "autocast" in features or "low precision" in features
    setup = Setup(rehearsal.batch_size, "checkpointing" in features, is_low_precision, rehearsal.optimizer)
    cause, fix = "device-full", remedies(device["roles"], setup)
    expandable = dataclasses.replace(settings, expandable=True)
    if "kept outputs" in features and device["peak_phase"] == "evaluation":
        cause, fix = (
            "eval-accumulation",
            "# A pass over the data keeps its outputs. Move each to the host: output.cpu()",
        )
    elif request.bytes >= capacity and request.bytes > device["peak_allocated"] / 2:
        cause, fix = "oversized-request", f"{shapes_fix(None)}\n{fix}"
    elif (
        settings.fraction
        and not replay_on_card(rehearsal, capacity, dataclasses.replace(settings, fraction=None)).failure
    ):
        cause, fix = "memory-cap", "torch.cuda.set_per_process_memory_fraction(1.0)"
    elif device["peak_allocated"] < capacity and not replay_on_card(rehearsal, capacity, expandable).failure:
        cause, fix = "fragmentation", f"# With this it fits:\n{command_for(expandable)}"
    place = f", in {request.module}" if request.module else ""
    return Finding(
        cause=cause,
        where="simulated",
        step=request.step if rehearsal.steps and request.phase != "load" else None,
        confidence="likely",
        summary=f"A request for {format_size(request.bytes)} would fail "
        f"{describe_moment(request.phase, request.step - 1)}{place}.",
        fix=fix,
    )
