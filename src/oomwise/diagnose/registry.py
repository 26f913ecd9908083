"""Finds the causes in `causes/`, and orders them by precedence."""

import importlib
import pkgutil

from oomwise._base.wording import STEP_PHASES
from oomwise.diagnose import causes
from oomwise.diagnose.cause import Cause, Reason
from oomwise.diagnose.failed_allocation import FailedAllocation
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.peak import PeakView

_MODULES = pkgutil.iter_modules(causes.__path__, f"{causes.__name__}.")
CAUSES: list[Cause] = sorted(
    (importlib.import_module(module.name).CAUSE for module in _MODULES), key=lambda cause: cause.precedence
)
_BY_NAME = {cause.name: cause for cause in CAUSES}


def cause_of(finding: Finding) -> Cause:
    return _BY_NAME[finding.cause]


def classify(failed: FailedAllocation) -> tuple[Cause, Reason]:
    """Returns the first cause that fits a failed allocation. The last one always does."""
    return next((cause, reason) for cause in CAUSES if cause.from_failure and (reason := cause.from_failure(failed)))


def find_steady_waste(peak: PeakView) -> list[Finding]:
    """Returns the waste in a peak, largest first. Each finding is given the peak's step and phase."""
    findings = [finding for cause in CAUSES if cause.from_peak and (finding := cause.from_peak(peak))]
    for finding in findings:
        finding.phase = peak.anatomy.phase
        finding.step = peak.anatomy.step + (finding.phase in STEP_PHASES) or None
    return sorted(findings, key=lambda finding: -(finding.bytes or 0))
