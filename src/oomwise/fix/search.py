"""Tries edits, cause by cause, until the job fits or nothing is left."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from oomwise._base import progress
from oomwise._base.errors import OomwiseError, say
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.fixes import Remedy
from oomwise.fix.candidates import Candidate, candidates_for
from oomwise.fix.proof import Proof, Prover, Status
from oomwise.fix.runs import Run, Runner
from oomwise.source.diff import diff_between
from oomwise.source.project import Project

MOST_EDITED_RUNS = 8
# The original, and up to two runs of it to compare with.
MOST_RUNS = MOST_EDITED_RUNS + 3


@dataclass
class Attempt:
    """One edit for one finding. `run` is None if the edit was not worth a run."""

    finding: Finding
    remedies: tuple[Remedy, ...]
    proof: Proof
    diff: bytes = b""
    run: Run | None = None


@dataclass
class State:
    """The project with the edits that have been taken, and its run."""

    project: Project
    run: Run
    taken: list[Attempt] = field(default_factory=list)


def _fault(finding: Finding) -> tuple[str, str | None]:
    return finding.cause, finding.holder


class Search:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._run_count = runner, 0
        self._script = next((word for word in runner.job.command if word.endswith(".py")), None)
        self._runs: dict[bytes, Run] = {}
        self.attempts: dict[bytes, Attempt] = {}
        project = Project([Path()])
        self.start = State(project, self._run(project, f"{runner.job.name} as it is"))
        if error := self.start.run.error:
            way_out = "make it run first, with no standard input"
            raise OomwiseError(f"{runner.job.name} failed, and not for lack of memory ({error}): {way_out}")
        self.prover = Prover(self.start.run, runner.is_simulated, self._rerun)

    def _run(self, project: Project, label: str, is_capped: bool = True) -> Run:
        self._run_count += 1
        say(f"run {self._run_count} of at most {MOST_RUNS}: {label}")
        progress.note(f"run {self._run_count}")
        return self._runner.run(project, is_capped)

    def _rerun(self, is_capped: bool) -> Run:
        label = "the original again" if is_capped else "the original without the cap"
        return self._run(self.start.project, f"{label}, to compare with", is_capped)

    def problems(self, run: Run) -> list[Finding]:
        """Once a job that died fits, only what goes on growing is still a problem."""
        return [one for one in run.report.findings if run.died or one.forecast or not self.start.run.died]

    def best_state(self, is_unsafe: bool) -> State:
        """With `is_unsafe`, what changes results is taken only where nothing else will do."""
        state = self._improve(self.start, False) or self.start
        return (self._improve(state, True) or state) if is_unsafe else state

    def _improve(self, state: State, is_unsafe: bool) -> State | None:
        """Returns the state that the first edits to work lead to, or None if the job still dies."""
        for attempt, project in self._attempts(state, is_unsafe):
            status, run = attempt.proof.status, attempt.run
            # While the job still dies, the next edit's run will show more.
            is_open = run is not None and run.died and status is Status.UNVERIFIED
            if run and status is not Status.FAILED and (status is Status.VERIFIED or is_open or is_unsafe):
                if better := self._improve(State(project, run, [*state.taken, attempt]), is_unsafe):
                    return better
                if run.died:
                    attempt.proof = Proof(Status.FAILED, "It helps, but memory still runs out.")
        return None if state.run.died else state

    def _attempts(self, state: State, is_unsafe: bool) -> Iterator[tuple[Attempt, Project]]:
        for finding in self.problems(state.run):
            for candidate in candidates_for(finding, state.project, self._script):
                key, diff = (diff_between(one.project, candidate.project) for one in (self.start, state))
                run = None
                if is_unsafe or not (proof := self._proof_without_a_run(candidate)):
                    if key not in self._runs and len(self._runs) >= MOST_EDITED_RUNS:
                        return
                    run = self._runs[key] = self._runs.get(key) or self._run(
                        candidate.project, f"with an edit for {finding.cause}"
                    )
                    remedies = [*(one for attempt in state.taken for one in attempt.remedies), *candidate.remedies]
                    proof = _failure(finding, state.run, run) or self.prover.prove(run, remedies)
                self.attempts[key] = Attempt(finding, candidate.remedies, proof, diff, run)
                yield self.attempts[key], candidate.project

    def _proof_without_a_run(self, candidate: Candidate) -> Proof | None:
        for remedy in (one for one in candidate.remedies if one.changes_results):
            if remedy.discards_data or not remedy.reason:
                return Proof(Status.CHANGES_RESULTS, "It changes results, so it was not run.")
            if not self.prover.has_whole_reference:
                return Proof(Status.UNVERIFIED, "It may change results, and there is no whole run to compare with.")
        return None


def _failure(finding: Finding, before: Run, after: Run) -> Proof | None:
    """Returns why the edit is of no use, if it is."""
    if after.error:
        return Proof(Status.FAILED, f"The job then fails: {after.error}")
    same = [one for one in after.report.findings if _fault(one) == _fault(finding)]
    if after.died:
        has_moved_on = after.progress == before.progress and all(one.location != finding.location for one in same)
        is_better = before.died and (has_moved_on or (after.progress > before.progress and not same))
        return None if is_better else Proof(Status.FAILED, "Memory still runs out.")
    remains = any(one.forecast or not before.died for one in same)
    return Proof(Status.FAILED, "The problem remains.") if remains else None
