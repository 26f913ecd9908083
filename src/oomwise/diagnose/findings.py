"""What a diagnosis says."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

_REPORT_FORMAT = 1
_FINDING_KEYS = "cause where bytes holder location step rank ranks node confidence summary evidence fix"


class Forecast(NamedTuple):
    """`limit_step` is where growth at this rate meets the limit, if one is known. A job with no steps counts passes."""

    text: str
    bytes_per_step: float | None = None
    limit_step: int | None = None


@dataclass(kw_only=True)
class Finding:
    """One problem. `bytes` is how much of the peak the `fix` would free; what is not known is None."""

    cause: str
    where: str
    summary: str
    fix: str
    bytes: int | None = None
    holder: str | None = None
    location: str | None = None
    step: int | None = None
    rank: int | None = None
    ranks: list[int] | None = None
    node: str | None = None
    confidence: str = "measured"
    evidence: list[str] = field(default_factory=list)
    forecast: Forecast | None = None

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _FINDING_KEYS.split()}


@dataclass(kw_only=True)
class Report:
    """The verdict on a run. `findings` holds problems only, the root cause first."""

    out_of_memory: bool = False
    outcome: str = ""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    figures: dict[str, int | None] | None = None
    devices: dict[str, dict[str, Any]] = field(default_factory=dict)
    first_failure: dict[str, Any] | None = None

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return {
            "format": _REPORT_FORMAT,
            "out_of_memory": self.out_of_memory,
            "outcome": self.outcome,
            "findings": [finding.to_dict() for finding in self.findings],
            "notes": self.notes,
            "figures": self.figures,
            "devices": self.devices,
            "first_failure": self.first_failure,
        }


# A rule yields findings, and remarks as plain strings.
Result = Finding | str
