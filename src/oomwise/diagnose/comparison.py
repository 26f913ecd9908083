"""What changed between two runs."""

from typing import Any

from oomwise._errors import OomwiseError
from oomwise.diagnose.findings import Finding, Report
from oomwise.diagnose.profiles import Profile, Profiles
from oomwise.evidence.records import HOST

_FORMAT = 1


def compare(before: Report, before_profiles: Profiles, after: Report, after_profiles: Profiles) -> dict[str, Any]:
    """The object that `compare --json` prints."""
    pairs = _pair(before_profiles, after_profiles)
    if not pairs:
        raise OomwiseError("the two runs have no device in common: compare runs on the same kind of device")
    earlier, later = ({_identity(one): one for one in report.findings} for report in (before, after))
    unpaired = [
        f"Only the run {when} used this: {profile.label}."
        for when, profiles, side in (("before", before_profiles, 0), ("after", after_profiles, 1))
        for profile in profiles.values()
        if not any(pair[side] is profile for pair in pairs.values())
    ]
    cut_short = [
        f"The run {when} ran out of memory, so its figures are lower bounds."
        for when, report in (("before", before), ("after", after))
        if report.out_of_memory
    ]
    return {
        "format": _FORMAT,
        "before": {"out_of_memory": before.out_of_memory, "outcome": before.outcome},
        "after": {"out_of_memory": after.out_of_memory, "outcome": after.outcome},
        "findings": {
            "gone": [finding.to_dict() for key, finding in earlier.items() if key not in later],
            "new": [finding.to_dict() for key, finding in later.items() if key not in earlier],
            "remaining": [finding.to_dict() for key, finding in later.items() if key in earlier],
        },
        "devices": {key: _compare_device(*pair) for key, pair in pairs.items()},
        "notes": cut_short + unpaired,
    }


def _identity(finding: Finding) -> tuple[object, ...]:
    """An edit moves lines, so the location is no part of it."""
    return finding.cause, finding.holder, finding.where == "host"


def _pair(before: Profiles, after: Profiles) -> dict[str, tuple[Profile, Profile]]:
    """A run with one GPU compares with another, whichever card each was given."""
    pairs = {key: (before[key], profile) for key, profile in after.items() if key in before}
    cards = [[key for key in profiles if key != HOST] for profiles in (before, after)]
    if len(cards[0]) == len(cards[1]) == 1:
        pairs = {cards[1][0]: (before[cards[0][0]], after[cards[1][0]])} | pairs
    return pairs


def _change(before: int | None, after: int | None) -> dict[str, int | None]:
    return {"before": before, "after": after, "change": None if before is None or after is None else after - before}


def _changes(before: dict[str, int], after: dict[str, int], are_known: tuple[bool, bool]) -> dict[str, Any]:
    """A name that a search did not find holds nothing worth naming. With no search at all, it is unknown."""
    sides = [
        {name: sizes.get(name, 0) if is_known else None for name in before | after}
        for sizes, is_known in zip((before, after), are_known, strict=True)
    ]
    changes = {name: _change(sides[0][name], sides[1][name]) for name in before | after}
    return dict(sorted(changes.items(), key=lambda entry: -abs(entry[1]["change"] or 0)))


def _compare_device(before: Profile, after: Profile) -> dict[str, Any]:
    are_searched = before.is_searched, after.is_searched
    has_roles = before.is_searched and bool(before.roles), after.is_searched and bool(after.roles)
    return {
        "where": after.where,
        "label": after.label,
        "peak": _change(before.peak, after.peak),
        "floor": _change(before.floor, after.floor),
        "growth_per_step": _change(before.growth_per_step, after.growth_per_step),
        "roles": _changes(before.roles, after.roles, has_roles),
        "holders": _changes(before.holders, after.holders, are_searched),
    }
