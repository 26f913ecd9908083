"""Replays the settings that people try against fragmentation, and orders them."""

from oomwise._base import progress
from oomwise.allocator.replay import Replayer, ReplayOutcome
from oomwise.allocator.settings import Settings, parse_settings

_CANDIDATES = (
    "",
    "expandable_segments:True",
    "max_split_size_mb:512",
    "max_split_size_mb:128",
    "max_split_size_mb:32",
    "roundup_power2_divisions:4",
    "roundup_power2_divisions:16",
)


def rank_settings(replayer: Replayer, capacity: int | None) -> list[ReplayOutcome]:
    """Those that fit come first, by peak reserved and then by driver calls. The rest, by how far they got.

    All start from the same repacked blocks, so the recorded settings are among them, to compare like with like.
    """
    recorded = replayer.workload.history.settings
    candidates: list[Settings] = [recorded, *map(parse_settings, _CANDIDATES)]
    distinct = progress.counting(list(dict.fromkeys(candidates)), "replaying other settings")
    outcomes = [replayer.replay(settings, capacity, repack=True) for settings in distinct]
    return sorted(outcomes, key=lambda one: (not one.fits, -(one.failed_at or 0), one.peak_reserved, one.driver_calls))


def cheapest_fitting(ranked: list[ReplayOutcome], recorded: Settings) -> ReplayOutcome | None:
    """A setting that only just fits keeps emptying its cache, and each time waits for the whole device."""
    cures = (outcome for outcome in ranked if outcome.fits and outcome.settings != recorded)
    return min(cures, key=lambda one: (one.retries, one.peak_reserved, one.driver_calls), default=None)
