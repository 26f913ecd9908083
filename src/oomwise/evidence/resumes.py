"""Links a process that resumed from a checkpoint to the earlier one that trained from scratch, for comparison."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from oomwise._base.errors import OomwiseError
from oomwise.evidence.launch_ids import DEFAULT_ROOT, launch_id_at
from oomwise.evidence.reader import RecordingReader
from oomwise.evidence.recording import LaunchLog, ProcessLog, Recording
from oomwise.evidence.records import Checkpoint, Model, Phase, StepBlock
from oomwise.evidence.writer import SUFFIX

_MOST_FOLDERS = 12
# A file server's clock may differ from ours, and a job can be killed between a save and its next record.
_CLOCK_SLACK_S = 60.0


def resumed_from(process: ProcessLog) -> Checkpoint | None:
    """Returns the last checkpoint loaded before training, if it restored an optimizer or no step followed."""
    loads = [one for one in process.checkpoints if one.step == 0]
    resuming = [one for one in loads if one.resumes_optimizer or not process.all(StepBlock)]
    return next((one for one in reversed(resuming) if one.file_time), resuming[-1] if resuming else None)


def link_resumes(recording: Recording, is_whole_folder: bool = True) -> None:
    """Sets `fresh` on each process that resumed. `is_whole_folder` is false if only one launch was read."""
    earlier_runs = _EarlierRuns(recording, is_whole_folder)
    for launch in recording.launches.values():
        for process in launch.processes:
            if resumed_from(process) is not None:
                process.fresh = earlier_runs.fresh_before(launch, process)


class _EarlierRuns:
    def __init__(self, recording: Recording, is_whole_folder: bool) -> None:
        self._recording = recording
        self._is_whole_folder = is_whole_folder
        self._other_recordings: dict[Path, Recording] = {}
        self._by_rank: dict[int, dict[int | None, list[tuple[LaunchLog, ProcessLog]]]] = {}

    def fresh_before(self, launch: LaunchLog, process: ProcessLog) -> ProcessLog | None:
        """Follows the chain of resumes back to the process that started from scratch.

        Any earlier run in the same folder counts, since a folder belongs to one job. A run in another folder counts
        only if it wrote the checkpoint.
        """
        folder, wanted = self._own_folder, process
        while (load := resumed_from(process)) is not None:
            earlier = next(self._before(folder, process), None)
            if earlier is None and (writer := self._writer_of(load, launch, process)):
                folder, earlier = writer
            if earlier is None:
                return None
            launch, process = earlier
        return process if _could_be_same_model(process, wanted) else None

    @functools.cached_property
    def _own_folder(self) -> Recording:
        return self._recording if self._is_whole_folder else _read(self._recording.folder)

    def _before(self, recording: Recording, later: ProcessLog) -> Iterator[tuple[LaunchLog, ProcessLog]]:
        """Yields the earlier processes of the same rank that took a step, latest first."""
        if id(recording) not in self._by_rank:
            by_rank = self._by_rank[id(recording)] = {}
            runs = [(launch, one) for launch in recording.launches.values() for one in launch.processes]
            for launch, one in sorted(runs, key=lambda run: -run[1].header.time):
                if any(not block.evaluation for block in one.all(StepBlock)):
                    by_rank.setdefault(one.header.rank, []).append((launch, one))
        runs = self._by_rank[id(recording)].get(later.header.rank, [])
        return (run for run in runs if run[1].header.time < run[1].last_time <= later.header.time)

    def _writer_of(
        self, load: Checkpoint, launch: LaunchLog, process: ProcessLog
    ) -> tuple[Recording, tuple[LaunchLog, ProcessLog]] | None:
        if load.file_time is None or launch.header is None:
            return None
        started_before = launch_id_at(load.file_time + _CLOCK_SLACK_S)
        for folder in [folder for name, folder in self._other_folders if name < started_before][:_MOST_FOLDERS]:
            if folder not in self._other_recordings:
                self._other_recordings[folder] = _read(folder)
            for run in self._before(self._other_recordings[folder], process):
                if (
                    run[0].header
                    and run[0].header.program == launch.header.program
                    and _was_saving_at(run[0], load.file_time)
                ):
                    return self._other_recordings[folder], run
        return None

    @functools.cached_property
    def _other_folders(self) -> list[tuple[str, Path]]:
        """The other folders under `.oomwise/`, latest first, each with the name of its first file."""
        own = self._recording.folder.resolve()
        files = own.parent.glob(f"*/*-supervisor-*{SUFFIX}") if own.parent.name == DEFAULT_ROOT.name else []
        first_names = {file.parent: file.name for file in sorted(files, reverse=True) if file.parent != own}
        return sorted(((name, folder) for folder, name in first_names.items()), reverse=True)


def _read(folder: Path) -> Recording:
    with contextlib.suppress(OSError, OomwiseError):
        return RecordingReader(folder).refresh()
    return Recording(folder)


def _was_saving_at(launch: LaunchLog, file_time: float) -> bool:
    began, ended = launch.span
    phases = (phase for process in launch.processes for phase in process.all(Phase))
    return began <= file_time <= ended + _CLOCK_SLACK_S and any(phase.name == "save" for phase in phases)


def _could_be_same_model(one: ProcessLog, other: ProcessLog) -> bool:
    kinds = [{(model.type, model.trainable_bytes) for model in log.all(Model)} for log in (one, other)]
    return not all(kinds) or bool(kinds[0] & kinds[1])
