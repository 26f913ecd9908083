"""The metrics that `--to-loggers` adds to a trainer's own."""

from oomwise._base.devices import HOST
from oomwise._base.fault_barrier import FaultBarrier
from oomwise._base.sizes import MIB
from oomwise.evidence.forecasts import read_forecast
from oomwise.evidence.records import Levels
from oomwise.probe.events import notify, state
from oomwise.probe.tracker import Tracker

barrier = FaultBarrier("sending memory to the job's loggers")


def read() -> dict[str, float]:
    """Returns each device's memory now, and the forecast if there is one."""
    probe = next((probe for probe in state.probes if probe.to_loggers), None)
    readings: list[tuple[int, Levels, Levels]] = []
    if probe is not None:
        notify(Tracker.gauges_wanted, readings, only=probe)
    if probe is None or not readings:
        return {}
    steps, levels, peaks = readings[0]
    metrics: dict[str, float] = {}
    for device, level in levels.items():
        name, peak = "host" if device == HOST else device.replace(":", ""), peaks.get(device, level)
        if device == HOST:
            sizes = {"resident": level.reserved, "peak": peak.reserved}
        else:
            sizes = {"allocated": level.allocated, "reserved": level.reserved, "peak": peak.allocated}
        metrics |= {f"oomwise/{name}_{gauge}_mib": size / MIB for gauge, size in sizes.items() if size is not None}
    if forecast := read_forecast(probe.folder, probe.launch_id):
        bytes_per_step, limit_step = forecast
        metrics["oomwise/growth_per_step_mib"] = bytes_per_step / MIB
        if limit_step is not None:
            metrics["oomwise/steps_to_limit"] = max(0, limit_step - steps)
    return metrics
