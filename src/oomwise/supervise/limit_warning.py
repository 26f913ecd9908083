"""Prints the verdict so far when the job nears its memory limit, since the kill may take the supervisor too."""

import contextlib
import shlex
from pathlib import Path

from oomwise._base.errors import say
from oomwise._base.sizes import format_size
from oomwise._base.wording import describe_limit, describe_moment
from oomwise.diagnose.findings import Report
from oomwise.evidence.recording import LaunchLog
from oomwise.evidence.records import Phase, Sample
from oomwise.report.terminal import show

_MOST_VERDICTS = 3


def explain_command(folder: Path) -> str:
    return f"oomwise explain --all {shlex.quote(str(folder))}"


def show_during_job(lead_in: str, report: Report, folder: Path) -> None:
    say(lead_in)
    with contextlib.suppress(OSError):
        show(report, to_stderr=True, more_command=explain_command(folder))


class LimitWarning:
    """Warns once. After that it speaks only of a cause that it has not yet shown."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shown: set[tuple[str, str | None]] = set()
        self._has_warned = False

    def warn(self, sample: Sample, launch: LaunchLog) -> bool:
        """Prints one line that needs no diagnosis, for there may be no time for one. Returns whether it did."""
        if self._has_warned or sample.limit is None:
            return False
        self._has_warned = True
        phases = (phase for process in launch.processes if (phase := process.last(Phase)) and phase.name)
        phase = max(phases, key=lambda one: one.time or 0, default=None)
        moment = f" {describe_moment(phase.name, phase.step)}" if phase else ""
        moment += f" ({phase.location})" if phase and phase.location else ""
        say(
            f"warning: only {format_size(max(0, sample.headroom or 0))} is left of {describe_limit(*sample.limit)}"
            f"{moment}. If the job is killed with no verdict, run: {explain_command(self._folder)}"
        )
        return True

    def has_news(self, report: Report) -> bool:
        return len(self._shown) < _MOST_VERDICTS and bool(report.findings) and _root_cause(report) not in self._shown

    def show(self, report: Report) -> None:
        if self.has_news(report):
            self._shown.add(_root_cause(report))
            show_during_job("the limit is near, so here is the verdict so far:", report, self._folder)


def _root_cause(report: Report) -> tuple[str, str | None]:
    """Returns the first finding on the host, since that is the memory that is running out, or else the first."""
    finding = min(report.findings, key=lambda one: one.where != "host")
    return finding.cause, finding.holder
