"""What `oomwise fit` and the script's shape-only run pass to each other, through temporary files."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from oomwise._base.errors import NO_ROOM
from oomwise.evidence.cards import Card

EMPTY_CACHE = 0
RESULT_PATTERN = "result-*.json"
NO_ROOM_EXIT_CODE = 74  # EX_IOERR


class RehearsalPlan(NamedTuple):
    """The run's instructions. `folder` takes its results."""

    folder: str
    steps: int | None
    card: Card

    def result_path(self) -> Path:
        return Path(self.folder, RESULT_PATTERN.replace("*", str(os.getpid())))


@dataclass(slots=True)
class Request:
    """One allocation. It `is_per_sample` if it grows with the batch size."""

    bytes: int
    role: str
    phase: str
    step: int
    module: str | None = None
    is_per_sample: bool = False


class Guess(NamedTuple):
    """A place where the script needed a tensor's values, which a shape-only run does not have.

    `kind` is `branch`, `count` (an integer was read) or `size` (a data-dependent shape was taken at its largest).
    """

    kind: str
    location: str
    is_users: bool


class LoaderScan(NamedTuple):
    """How much of a loader's data was searched for the longest batch. `samples` is None if it cannot be searched."""

    samples: int | None
    seen: int
    is_varied: bool


@dataclass
class Rehearsal:
    """The run's result. In `events`, N allocates request N (counted from 1) and -N frees it."""

    requests: list[Request] = field(default_factory=list)
    events: list[int] = field(default_factory=list)
    settings: str = ""
    fraction: float | None = None
    steps: int = 0
    floors: list[int] = field(default_factory=list)
    ending: str = "finished"
    problem: str | None = None
    batch_size: int | None = None
    input_shapes: list[list[int]] = field(default_factory=list)
    scans: list[LoaderScan] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    optimizer: str | None = None
    can_checkpoint: bool = False
    anatomy: str | None = None  # as a recording's line has it

    def save(self, path: Path) -> None:
        """Writes the whole result or none. On a full disk it ends the process, whose exit code needs no room."""
        requests = [[getattr(request, name) for name in Request.__slots__] for request in self.requests]
        plain = {one.name: getattr(self, one.name) for one in dataclasses.fields(self)} | {"requests": requests}
        try:
            (part := path.with_suffix(".part")).write_text(json.dumps(plain))
            part.replace(path)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            os._exit(NO_ROOM_EXIT_CODE)

    @classmethod
    def load(cls, path: Path) -> "Rehearsal":
        plain = json.loads(path.read_text())
        for name, kind in (("requests", Request), ("scans", LoaderScan), ("guesses", Guess)):
            plain[name] = [kind(*fields) for fields in plain[name]]
        return cls(**plain)
