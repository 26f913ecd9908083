"""Where a running job stands now."""

from collections.abc import Iterator
from typing import NamedTuple

from oomwise._base.devices import HOST
from oomwise._base.wording import name_device
from oomwise.diagnose.recording.attempts import Attempt
from oomwise.diagnose.recording.levels import highest
from oomwise.diagnose.recording.process_view import ProcessView
from oomwise.evidence.records import Sample

_MOST_GAUGES = 4


class Gauge(NamedTuple):
    """The memory of one device or host. `history` ends at the present."""

    label: str
    history: list[int]
    limit: int | None
    growth_per_step: float | None

    @property
    def share(self) -> float:
        return self.history[-1] / (self.limit or 2**63)


def read_gauges(attempt: Attempt) -> list[Gauge]:
    """Returns the fullest few devices, and then the fullest few hosts."""
    kinds = (list(_devices(attempt)), list(_hosts(attempt)))
    return [gauge for kind in kinds for gauge in sorted(kind, key=lambda one: -one.share)[:_MOST_GAUGES]]


def _slope(view: ProcessView, device: str) -> float | None:
    return view.trend(device, reserved=device == HOST).late_slope


def _devices(attempt: Attempt) -> Iterator[Gauge]:
    for view in attempt.views:
        for name in view.accelerators:
            history = [highest(name, [block]) for block in view.steps or view.passes if name in block.memory]
            device, whose = view.device(name), "" if view.rank is None else f", rank {view.rank}"
            if history and device:
                yield Gauge(name_device(name) + whose, history, device.capacity, _slope(view, name))


def _hosts(attempt: Attempt) -> Iterator[Gauge]:
    for launch, views in attempt.by_launch():
        if samples := launch.all(Sample):
            node = views[0].node if views else launch.header.node if launch.header else ""
            slopes = [slope for view in views if (slope := _slope(view, HOST)) is not None]
            limit = samples[-1].limit.bytes if samples[-1].limit else None
            label = f"Host {node}" if len(attempt.launches) > 1 else "Host"
            yield Gauge(label, [sample.total for sample in samples], limit, sum(slopes) if slopes else None)
