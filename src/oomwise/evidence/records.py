"""The records of a recording. docs/recording.md describes the format.

Sizes are bytes, times are Unix seconds by the writer's clock, and a `step` is the number of optimizer steps that were
complete. Devices go by torch's names (`cpu`, `cuda:0`). What is not known is None.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

FORMAT = 1
OFFLOADED = "offloaded "  # before the name of a role
LAST_TRACEBACK = "sys.last_traceback"


class Level(NamedTuple):
    """On the host, `allocated` is what malloc has handed out and `reserved` is what is resident."""

    allocated: int | None
    reserved: int | None


class Usage(NamedTuple):
    """Over a run of steps: the lowest level between two steps, and the highest within one."""

    floor: int | None
    floor_reserved: int | None
    peak: int | None
    peak_reserved: int | None


class Limit(NamedTuple):
    source: str
    bytes: int


class ProcessMemory(NamedTuple):
    """Memory that the kernel cannot drop: anonymous and shared-memory pages, without the page cache."""

    pid: int
    resident: int
    proportional: int | None
    private: int | None


class GpuUse(NamedTuple):
    uuid: str
    capacity: int
    used: int
    by_job: int | None
    other_pids: list[int]


Levels = dict[str, Level]
Shapes = dict[str, list[int]]


@dataclass
class SourceSite:
    """What the user's source says about a variable."""

    location: str
    statement: str
    accumulates: bool = False
    trimmed: bool = False
    stacked: bool = False
    read: bool = False


@dataclass
class Holder:
    """`before` is its size at the previous census, if it has ever grown. `item_shape` is of a floating tensor."""

    path: str
    type: str
    bytes: dict[str, int]
    before: dict[str, int] | None = None
    length: int | None = None
    max_length: int | None = None
    python_bytes: int = 0
    parameter_bytes: int = 0
    opaque_objects: int = 0
    graph_nodes: int = 0
    graph_bytes: int = 0
    graph_roots: str | None = None
    item_kind: str | None = None
    item_shape: list[int] | None = None
    heavy_fields: list[str] = field(default_factory=list)
    cycle: str | None = None
    in_dataset: bool = False
    site: SourceSite | None = None


@dataclass
class Launch:
    """Opens the supervisor's file."""

    format: int
    launch_id: str
    time: float
    node: str
    program: str
    pid: int
    pid_started: float | None = None
    limits: list[Limit] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)


@dataclass
class Sample:
    """It is `notable` if it set a record."""

    time: float
    total: int
    limit: Limit | None = None
    headroom: int | None = None
    shm_used: int | None = None
    shm_capacity: int | None = None
    processes: list[ProcessMemory] = field(default_factory=list)
    gpus: list[GpuUse] = field(default_factory=list)
    notable: bool = False


@dataclass
class LaunchEnd:
    time: float
    exit_code: int | None = None
    signal: str | None = None
    killer: str | None = None
    peak: int | None = None


@dataclass
class Process:
    """Opens the file of one process of the job. `node_rank` is its launcher's number among the job's."""

    format: int
    launch_id: str
    time: float
    node: str
    pid: int
    torch: str
    rank: int | None = None
    node_rank: int | None = None


@dataclass
class Rank:
    """The process has joined a process group since its header was written."""

    rank: int


@dataclass
class RankExit:
    """A launcher saw one of its ranks fail. A negative `exit_code` is a signal. Each is a file's header too."""

    format: int
    launch_id: str
    time: float
    pid: int
    exit_code: int


@dataclass
class Device:
    name: str
    backend: str
    capacity: int | None = None
    uuid: str | None = None


@dataclass
class Model:
    step: int
    type: str
    parameter_bytes: dict[str, int]
    trainable_bytes: int
    vocabulary: int | None = None
    location: str | None = None
    is_low_precision: bool = False
    is_checkpointed: bool = False


@dataclass
class PlannedSteps:
    last_step: int


@dataclass
class Phase:
    """The job has entered this phase. None means that phases are no longer being written."""

    step: int
    memory: Levels
    name: str | None = None
    location: str | None = None
    optimizer: str | None = None
    time: float | None = None


@dataclass
class StepBlock:
    """A run of training steps, or of evaluation passes, numbered from 1.

    It is `notable` if a peak or an input set a record.
    """

    first: int
    last: int
    step: int
    time: float
    memory: dict[str, Usage]
    evaluation: bool = False
    peak_phase: str | None = None
    inputs: Shapes = field(default_factory=dict)
    inputs_at: int | None = None
    output_bytes: int | None = None
    spikes: list[Any] = field(default_factory=list)
    notable: bool = False


@dataclass
class Batch:
    """An input larger than any before it, written before the model sees it."""

    step: int
    index: int
    inputs: Shapes
    evaluation: bool = False
    tokens: int | None = None
    location: str | None = None
    arguments: dict[str, str] = field(default_factory=dict)


@dataclass
class HolderSearch:
    """`pinned` is host memory that is locked in RAM, whatever its role."""

    step: int
    passes: int
    trigger: str
    memory: Levels
    heap_free: int | None = None
    roles: dict[str, dict[str, int]] = field(default_factory=dict)
    holders: list[Holder] = field(default_factory=list)
    location: str | None = None
    pinned: int | None = None


@dataclass
class NotebookInventory:
    """What a notebook holds between two cells, models included. `leftovers` are what its shell keeps unasked."""

    step: int
    memory: Levels
    holders: list[Holder] = field(default_factory=list)
    leftovers: list[Holder] = field(default_factory=list)
    time: float | None = None


@dataclass
class FailedCell:
    """The last failed allocation ended a notebook's cell."""

    step: int


@dataclass
class Checkpoint:
    """What became of a loaded checkpoint. A later record with the same number replaces an earlier one.

    `restores` are the user's calls of `load_state_dict` on its variable. `file_time` is when the file was written,
    and `loader` is the library that read it, where that is one with a cure of its own.
    """

    number: int
    step: int
    before: Levels
    file_bytes: int | None = None
    location: str | None = None
    variable: str | None = None
    peak: Levels = field(default_factory=dict)
    loaded_bytes: dict[str, int] = field(default_factory=dict)
    statement: str | None = None
    resumes_optimizer: bool = False
    restores: list[SourceSite] = field(default_factory=list)
    retained: dict[str, int] = field(default_factory=dict)
    steps_retained: int = 0
    holders: list[Holder] = field(default_factory=list)
    file_time: float | None = None
    loader: str | None = None


@dataclass
class TrialStart:
    number: int
    step: int
    location: str | None = None
    time: float | None = None


@dataclass
class GradPass:
    """A model in eval mode is about to build a graph. `used` withdraws it: a backward pass did follow."""

    step: int
    index: int
    model: str
    location: str | None = None
    function: str | None = None
    used: bool = False


@dataclass
class Workers:
    time: float
    step: int
    loader: int
    pids: list[int]
    forked: bool
    inherited: int | None = None
    location: str | None = None
    holders: list[Holder] = field(default_factory=list)


@dataclass
class Failure:
    """An allocation failed. The job may have caught the error and gone on."""

    step: int
    device: str
    phase: str | None = None
    location: str | None = None
    requested: int | None = None
    capacity: int | None = None
    allowed: int | None = None
    free: int | None = None
    allocated: int | None = None
    reserved: int | None = None
    snapshot: str | None = None
    time: float | None = None


@dataclass
class Rescue:
    """A protected batch got through after `failures` OOMs. With none, its size was known to be too large."""

    step: int
    number: int
    parts: int
    windows: int
    failures: int
    evaluation: bool = False
    time: float | None = None


@dataclass
class ProcessExit:
    step: int
    memory: Levels
    peak: Levels
    error: str | None = None
    out_of_memory: bool = False
    time: float | None = None


KINDS: dict[str, type] = {
    "batch": Batch,
    "block": StepBlock,
    "casualty": RankExit,
    "census": HolderSearch,
    "checkpoint": Checkpoint,
    "device": Device,
    "ending": LaunchEnd,
    "exit": ProcessExit,
    "failed-cell": FailedCell,
    "failure": Failure,
    "grad-pass": GradPass,
    "inventory": NotebookInventory,
    "launch": Launch,
    "model": Model,
    "phase": Phase,
    "plan": PlannedSteps,
    "process": Process,
    "rank": Rank,
    "rescue": Rescue,
    "sample": Sample,
    "trial": TrialStart,
    "workers": Workers,
}
