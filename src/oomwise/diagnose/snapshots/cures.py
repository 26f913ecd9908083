"""Puts into words what replay shows about other allocator settings."""

import shlex
from typing import NamedTuple

from oomwise._base.sizes import format_mib
from oomwise._base.wording import count
from oomwise.allocator.replay import Replayer, ReplayOutcome, cheapest_fitting, rank_settings
from oomwise.allocator.settings import VARIABLE, Settings
from oomwise.diagnose.allocation import SMALLER_STEP


class Cure(NamedTuple):
    is_found: bool
    evidence: list[str]
    fix: str


def name_settings(settings: Settings) -> str:
    return str(settings) or "the default settings"


def command_for(settings: Settings) -> str:
    return f"export {VARIABLE}={shlex.quote(str(settings))}" if str(settings) else f"unset {VARIABLE}"


def find_cure(replayer: Replayer, capacity: int, ranked: list[ReplayOutcome] | None = None) -> Cure:
    recorded = replayer.workload.history.settings
    ranked = ranked or rank_settings(replayer, capacity)
    cure = cheapest_fitting(ranked, recorded)
    if cure is None:
        tried = f"None of the {len(ranked) - 1} other allocator settings that replay tried"
        return Cure(False, [f"{tried} fits this work into {format_mib(capacity)}."], SMALLER_STEP)
    result = f"Replayed with {name_settings(cure.settings)}, the recorded work fits: {format_mib(cure.peak_reserved)}"
    result += f" of {format_mib(capacity)} reserved, {count(cure.driver_calls, 'driver call')}"
    evidence = [f"{result}, {cure.retries:,} {'retry' if cure.retries == 1 else 'retries'}."]
    if cure.is_repacked and any(outcome.fits and outcome.settings == recorded for outcome in ranked):
        evidence.append(
            "That is no proof: the trace starts mid-run, and from a fresh layout the recorded settings fit it too."
        )
    return Cure(True, evidence, command_for(cure.settings))
