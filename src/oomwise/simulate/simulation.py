"""Switches the simulated GPU on and off in this process."""

import os
from contextlib import ExitStack

from oomwise._base.devices import SIMULATED
from oomwise._base.errors import OomwiseError
from oomwise._base.patching import Patches
from oomwise._base.versions import SIMULATION, require_version
from oomwise._torch import simulation_api
from oomwise.evidence.cards import Card
from oomwise.probe import accelerators, hooks
from oomwise.simulate import cuda_api
from oomwise.simulate.adoption import Adoption
from oomwise.simulate.charging import Computing
from oomwise.simulate.device import SimulatedDevice
from oomwise.simulate.placement import Placement


def simulating(capacity_bytes: int) -> ExitStack:
    """On from now, until the result is closed. A generator would close itself halfway through Python's exit."""
    if accelerators.simulated.device is not None:
        raise OomwiseError("a simulated GPU is already on: use either --simulate-gpu or one `with simulated_gpu()`")
    require_version(SIMULATION)
    hooks.install()  # first, so that the probe sees a model after it has been put on the device
    device, patches = SimulatedDevice(capacity_bytes), Patches()
    mode = Computing(device)
    placement, adoption = Placement(mode, always_claims_cuda=False), Adoption(mode)
    with ExitStack() as stack:
        stack.callback(patches.close)
        stack.callback(setattr, accelerators.simulated, "device", None)
        simulation_api.turn_compiler_off(patches)
        placement.install(patches)
        adoption.follow_calls(patches)
        adoption.follow_set_up(patches)
        cuda_api.install_device(patches, placement, Card(f"{SIMULATED} GPU", capacity_bytes), False)
        cuda_api.install_counters(patches, device)
        cuda_api.install_distributed(patches)
        accelerators.simulated.device = device
        stack.enter_context(mode)
        return stack.pop_all()


def _after_fork() -> None:
    if accelerators.simulated.device is not None:
        accelerators.simulated.device.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
