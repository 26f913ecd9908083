"""Takes the anatomy of a rehearsal's second step, at the moment at which its first step had the most in memory."""

import torch

from oomwise._base.patching import patched
from oomwise.evidence.records import Anatomy, Level
from oomwise.evidence.writer import encode
from oomwise.probe import accelerators
from oomwise.probe.anatomy.recorder import AnatomyRecorder
from oomwise.probe.events import state
from oomwise.probe.models import ModelRegistry
from oomwise.probe.steps import StepCounter
from oomwise.simulate.device import SimulatedDevice
from oomwise.simulate.fit.allocations import AllocationLog


class RehearsalAnatomy:
    def __init__(self, device: AllocationLog, steps: StepCounter) -> None:
        self._device, self._steps = device, steps
        self._models, rehearsal = ModelRegistry(), device.rehearsal
        self._recorder = AnatomyRecorder(
            lambda record: setattr(rehearsal, "anatomy", encode(record).decode()), self._models, steps
        )
        self._step = self._moments = self._fullest_moment = self._fullest_bytes = 0

    def model_called(self, model: torch.nn.Module) -> None:
        self._models.identify(model).last_step = self._steps.count
        self._recorder.calls.follow(self._steps.count)
        state.calls = self._recorder.calls

    def optimizer_made(self, optimizer: object) -> None:
        self._models.use_optimizer(optimizer, self._steps.count + 1)

    def moment_passed(self, phase: str) -> None:
        """Call it as each module starts, and as the backward pass does."""
        if self._step != self._steps.count:
            self._step, self._moments = self._steps.count, 0
        self._moments += 1
        allocated_bytes = self._device.allocated_bytes()
        if self._step == 0 and allocated_bytes >= self._fullest_bytes:
            self._fullest_moment, self._fullest_bytes = self._moments, allocated_bytes
        elif self._step == 1 and (self._moments == self._fullest_moment or self._is_last_chance(phase)):
            record = Anatomy(self._step, "peak", phase, {self._device.device_name: Level(allocated_bytes, None)})
            simulated = self._device if isinstance(self._device, SimulatedDevice) else None
            with patched(accelerators.simulated, "device", simulated):
                self._recorder.record(record)

    def _is_last_chance(self, phase: str) -> bool:
        return phase == "backward" and self._device.rehearsal.anatomy is None
