"""Switches the simulated GPU on and off in this process."""

import os
from contextlib import ExitStack

from oomwise._base.devices import SIMULATED
from oomwise._base.errors import OomwiseError
from oomwise._base.job_environment import CHECK_DEVICES_VARIABLE
from oomwise._base.patching import Patches
from oomwise._base.versions import SIMULATION, require_version
from oomwise.evidence.cards import Card
from oomwise.probe import accelerators, hooks
from oomwise.simulate import cuda_api
from oomwise.simulate.device import SimulatedDevice
from oomwise.simulate.dispatch import ComputingMode
from oomwise.simulate.implicit_placement import ImplicitPlacement
from oomwise.simulate.mixed_devices import DeviceCheckingMode


def simulating(capacity_bytes: int) -> ExitStack:
    """Turns the simulated GPU on until the result is closed. A generator would close itself during Python's exit."""
    if accelerators.simulated.device is not None:
        raise OomwiseError("a simulated GPU is already on: use either --simulate-gpu or one `with simulated_gpu()`")
    require_version(SIMULATION)
    hooks.install()  # first, so that the probe's lasting wrappers lie under those that are undone
    kind = DeviceCheckingMode if os.environ.get(CHECK_DEVICES_VARIABLE) else ComputingMode
    mode = kind(SimulatedDevice(capacity_bytes))
    with ExitStack() as stack:
        patches = stack.enter_context(Patches())
        cuda_api.install(patches, mode, Card(f"{SIMULATED} GPU", capacity_bytes), is_available=False)
        implicit_placement = ImplicitPlacement(mode)
        implicit_placement.place_called_models(patches)
        implicit_placement.place_during_setup(patches)
        patches.set(accelerators.simulated, "device", mode.device)
        patches.enter_context(mode)
        return stack.pop_all()


def _after_fork() -> None:
    if accelerators.simulated.device is not None:
        accelerators.simulated.device.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
