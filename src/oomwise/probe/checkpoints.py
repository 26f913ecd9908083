"""Follows the tensors of a loaded checkpoint, through weak references, until they are freed or put to use."""

import ast
import io
import os
import stat
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.multiprocessing.reductions import StorageWeakRef

from oomwise._base.devices import HOST
from oomwise._base.fault_barrier import reraise_if_from_job
from oomwise._base.sizes import KIB, MIB
from oomwise._torch import private_api
from oomwise.evidence.records import Checkpoint, Levels, SourceSite
from oomwise.probe.accelerators import device_of
from oomwise.probe.holders.walk import CheckpointMarks
from oomwise.probe.inputs import shape_of
from oomwise.probe.meter import raise_peaks
from oomwise.probe.models import Models
from oomwise.probe.statements import calls_that_restore, statement_of, without_literals
from oomwise.probe.surveyor import Surveyor
from oomwise.probe.tensors import find_tensors, storages
from oomwise.probe.throttle import Throttle
from oomwise.probe.user_frames import calling_user_frame, format_location, frames_outward, user_frame, user_location

_SMALLEST_BYTES = 8 * MIB
_HEAD_BYTES = 64 * KIB
# The names of the tensors come first in a file of torch's or of safetensors'.
_CHECKPOINT_WORDS = (b"weight", b"param_groups", b"exp_avg", b"momentum_buffer", b"state_dict")
_MOST_VALUES = 80_000
_DEEPEST_NEST = 8
_MOST_FOLLOWED = 8
_STEPS_FOLLOWED = 3

# For each module of a framework that loads checkpoints in a way of its own, the name to record.
loaders: dict[str, str] = {}


@dataclass
class _Loaded:
    ref: StorageWeakRef
    device: str
    size_bytes: int
    shape: tuple[int, ...]
    writes: int


@dataclass
class _Followed:
    record: Checkpoint
    loaded: dict[int, _Loaded] = field(default_factory=dict)
    is_loading: bool = True
    unused_bytes: int = 0
    # As in `{name: tensor.float() for ...}`: the variable gets new tensors, and the loaded ones die at once.
    is_converted: bool = False
    # Their pages belong to the file, so the kernel can drop them.
    mapped: dict[int, _Loaded] = field(default_factory=dict)


class File(NamedTuple):
    size_bytes: int | None = None
    is_checkpoint: bool = False
    written_at: float | None = None

    @property
    def is_too_small(self) -> bool:
        return self.size_bytes is not None and self.size_bytes < _SMALLEST_BYTES


def sniff(source: object) -> File:
    """Pipes and open files are left alone."""
    if type(source) is io.BytesIO:  # as for every tensor that is unpickled
        return File(0 if source.closed else len(source.getvalue()))
    if not isinstance(source, (str, os.PathLike)):
        return File()
    try:
        status = os.stat(source)
        if not stat.S_ISREG(status.st_mode):
            return File()
        if status.st_size < _SMALLEST_BYTES:
            return File(status.st_size)
        with open(source, "rb") as file:
            head = file.read(_HEAD_BYTES)
    except (OSError, ValueError) as error:
        reraise_if_from_job(error)
        return File()
    return File(status.st_size, any(word in head for word in _CHECKPOINT_WORDS), round(status.st_mtime, 3))


class Checkpoints:
    def __init__(self, write: Callable[[object], None], models: Models, surveyor: Surveyor) -> None:
        self._write = write
        self._models = models
        self._surveyor = surveyor
        self._throttles = {True: Throttle(), False: Throttle()}  # shards of data must not crowd out a checkpoint
        self._count = 0
        self._opening: _Followed | None = None
        self.followed: list[_Followed] = []

    def begin(self, step: int, levels: Levels, file: File) -> None:
        self._opening = None
        if not self._throttles[file.is_checkpoint].allows():
            return
        self._count += 1
        frame = user_frame()
        statement = statement_of(frame) if frame else None
        record = Checkpoint(self._count, step, levels, file.size_bytes, user_location(), file_time=file.written_at)
        callers = (one.f_globals.get("__name__", "") for one in frames_outward(sys._getframe(1)))
        record.loader = next((loaders[name] for name in callers if name in loaders), None)
        self._opening = _Followed(record)
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], (ast.Name, ast.Attribute)):
            record.variable = ast.unparse(statement.targets[0])
            record.statement = without_literals(statement) if calling_user_frame() else None
            if frame and record.statement:
                filename = frame.f_code.co_filename
                calls = calls_that_restore(filename, frame.f_lineno, record.variable)
                record.restores = [
                    SourceSite(format_location(filename, one.lineno), without_literals(one)) for one in calls
                ]
            self._opening.is_converted = isinstance(statement.value, ast.DictComp)
        if file.is_checkpoint:
            self._write(record)

    def finish(self, result: object, levels: Levels) -> None:
        followed, self._opening = self._opening, None
        if followed is None:
            return
        record = followed.record
        for _, tensor in find_tensors([("", result)], _MOST_VALUES, _DEEPEST_NEST):
            for storage in storages(tensor):
                followed.loaded[private_api.storage_key(storage)] = _Loaded(
                    StorageWeakRef(storage),
                    device_of(storage),
                    storage.nbytes(),
                    tuple(shape_of(tensor) or ()),
                    private_api.write_count(tensor),
                )
        on_host = sum(entry.size_bytes for entry in followed.loaded.values() if entry.device == HOST)
        rises = [now - then for now, then in zip(levels[HOST], record.before[HOST], strict=True) if now and then]
        if rises and max(rises) < on_host / 2:
            followed.mapped = {key: entry for key, entry in followed.loaded.items() if entry.device == HOST}
            followed.loaded = {key: entry for key, entry in followed.loaded.items() if entry.device != HOST}
        for entry in followed.loaded.values():
            record.loaded_bytes[entry.device] = record.loaded_bytes.get(entry.device, 0) + entry.size_bytes
        self.followed = [*self.followed[1 - _MOST_FOLLOWED :], followed]

    def note_peaks(self, peaks: Levels) -> None:
        for followed in self.followed:
            if followed.is_loading:
                raise_peaks(followed.record.peak, peaks)

    def note_optimizer_resumed(self) -> None:
        for followed in self.followed:
            if followed.is_loading:
                followed.record.resumes_optimizer = True

    def review(self, step: int, after_step: bool) -> None:
        """Called before the first forward pass after a load, since that may be the last, and after a few steps."""
        due = [followed for followed in self.followed if after_step or followed.is_loading]
        if not due:
            return
        tensors: list[Any] = [tensor for _, tensor in self._models.tensors_by_role(step)]
        in_use = {private_api.storage_key(storage) for tensor in tensors for storage in storages(tensor)}
        shapes = {tuple(shape_of(tensor) or ()) for tensor in tensors}
        for followed in due:
            followed.is_loading = False
            if not self._review_one(followed, step, in_use, shapes):
                self.followed.remove(followed)

    def _review_one(self, followed: _Followed, step: int, in_use: set[int], shapes: set[tuple[int, ...]]) -> bool:
        """Returns whether to look again. Only tensors shaped like the model's count: the rest may be a dataset."""
        record = followed.record
        unused = {
            key: entry
            for key, entry in followed.loaded.items()
            if key not in in_use and entry.shape in shapes and not entry.ref.expired()
        }
        unused_bytes = sum(entry.size_bytes for entry in unused.values())
        marks = CheckpointMarks({key: entry.writes for key, entry in unused.items()})
        if followed.is_converted and record.variable:
            marks.variable, marks.shapes = record.variable.rpartition(".")[2], shapes
            marks.mapped = {key for key, entry in followed.mapped.items() if not entry.ref.expired()}
            unused_bytes = max(unused_bytes, record.file_bytes or 0)
        if unused_bytes < _SMALLEST_BYTES:
            if not record.steps_retained:
                record.retained, record.holders = {}, []
            self._write(record)
            return False
        # A search after the first step sees which of the tensors that step has updated.
        if (unused_bytes != followed.unused_bytes or step == record.step + 1) and self._surveyor.can_search():
            followed.unused_bytes = unused_bytes
            record.holders = self._surveyor.checkpoint_holders(step, marks)
            record.retained = {}
            for holder in record.holders:
                for device, size_bytes in holder.bytes.items():
                    record.retained[device] = record.retained.get(device, 0) + size_bytes
        record.steps_retained = step - record.step
        self._write(record)
        return record.steps_retained < _STEPS_FOLLOWED
