"""Where a running job stands now."""

from collections.abc import Iterator
from typing import NamedTuple

from oomwise._base.devices import HOST
from oomwise.diagnose.profiles import name_device
from oomwise.diagnose.recording.attempts import Attempt
from oomwise.diagnose.recording.process_view import ProcessView, highest
from oomwise.diagnose.recording.trend import Trend
from oomwise.evidence.records import Sample

_MOST_GAUGES = 4


class Gauge(NamedTuple):
    """`history` ends at the present."""

    label: str
    history: list[int]
    limit: int | None
    growth_per_step: float | None

    @property
    def share(self) -> float:
        return self.history[-1] / (self.limit or 2**63)


def read_gauges(attempt: Attempt) -> list[Gauge]:
    """The fullest few devices, and then hosts."""
    kinds = (list(_devices(attempt)), list(_hosts(attempt)))
    return [gauge for kind in kinds for gauge in sorted(kind, key=lambda one: -one.share)[:_MOST_GAUGES]]


def _slope(subject: ProcessView, device: str) -> float | None:
    return Trend(subject.steps or subject.passes, device, reserved=device == HOST).late_slope


def _devices(attempt: Attempt) -> Iterator[Gauge]:
    for subject in attempt.subjects:
        for name in subject.accelerators:
            history = [highest(name, [block]) for block in subject.steps or subject.passes if name in block.memory]
            device, whose = subject.device(name), "" if subject.rank is None else f", rank {subject.rank}"
            if history and device:
                yield Gauge(name_device(name) + whose, history, device.capacity, _slope(subject, name))


def _hosts(attempt: Attempt) -> Iterator[Gauge]:
    for launch, subjects in attempt.by_launch():
        if samples := launch.all(Sample):
            node = subjects[0].node if subjects else launch.header.node if launch.header else ""
            slopes = [slope for subject in subjects if (slope := _slope(subject, HOST)) is not None]
            limit = samples[-1].limit.bytes if samples[-1].limit else None
            label = f"Host {node}" if len(attempt.launches) > 1 else "Host"
            yield Gauge(label, [sample.total for sample in samples], limit, sum(slopes) if slopes else None)
