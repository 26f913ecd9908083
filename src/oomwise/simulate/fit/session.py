"""Sets up a rehearsal inside the script's process, and writes its result however it ends."""

import atexit
import multiprocessing.util
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from oomwise._base.patching import Function, Patches
from oomwise.evidence.rehearsal import Rehearsal, RehearsalPlan
from oomwise.probe.user_frames import user_location
from oomwise.simulate import cuda_api
from oomwise.simulate.fit import autocast, values
from oomwise.simulate.fit.allocations import RehearsalDevice
from oomwise.simulate.fit.observer import TrainingObserver
from oomwise.simulate.fit.shapes import ShapeOnlyMode
from oomwise.simulate.fit.weights import WeightFiles
from oomwise.simulate.implicit_placement import ImplicitPlacement

# Their kernels bypass PyTorch's dispatcher, so a rehearsal can neither run them nor see their shapes.
_FOREIGN_KERNELS = ("triton", "flash_attn", "xformers", "apex", "deepspeed", "cupy", "liger_kernel", "unsloth")


class RehearsalSession:
    def __init__(self, plan: RehearsalPlan) -> None:
        self._plan = plan
        self._rehearsal = Rehearsal()
        self._device = RehearsalDevice(plan.card.total_memory, self._rehearsal)
        self._patches = Patches()

    def begin(self, adapt_libraries: Callable[[Patches, RehearsalDevice, Callable[[str], NoReturn]], None]) -> None:
        plan, patches, device = self._plan, self._patches, self._device
        mode = ShapeOnlyMode(device, plan.card, self._give_up)
        cuda_api.install(patches, mode, plan.card, is_available=True)
        ImplicitPlacement(mode).place_called_models(patches)  # first, so that the observer finds a model on the device
        TrainingObserver(mode, plan.steps, self._end).install(patches)
        WeightFiles(mode.values, self._end).install(patches)
        values.watch_reads(patches, mode.values)
        mode.kernels.install()
        autocast.install(patches)
        torch.backends.mha.set_fastpath_enabled(False)  # it makes nested tensors, which have no shape
        patches.wrap(torch, "compile", self._compile)
        adapt_libraries(patches, device, self._give_up)
        atexit.register(self._at_exit)
        multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)  # a `multiprocessing` child skips `atexit`
        patches.enter_context(mode)

    def _compile(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], torch.nn.Module):
            self._device.note_feature("torch.compile")
        return original(*args, **kwargs)

    def _save(self) -> None:
        self._device.apply_frees()
        if len(self._device.indices_used) > 1:
            self._device.note_feature("several GPUs")
        self._rehearsal.guesses = list(values.guesses)
        self._rehearsal.save(self._plan.result_path())

    def _end(self, ending: str) -> NoReturn:
        """Saves the result and exits at once, since a `finally` or an exit handler is where scripts save weights."""
        self._rehearsal.ending = ending
        self._save()
        os._exit(0)

    def _give_up(self, kernel: str) -> NoReturn:
        self._rehearsal.problem = f"{user_location() or 'the script'} uses {kernel}"
        self._end("unmodelled")

    def _at_exit(self) -> None:
        if (error := getattr(sys, "last_value", None)) is not None:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            modules = [frame.f_globals.get("__name__", "") for frame in frames]
            modules += [error.name or ""] if isinstance(error, ImportError) else []
            packages = (module.partition(".")[0] for module in modules)
            foreign = next((package for package in packages if package in _FOREIGN_KERNELS), None)
            place = user_location(reversed(frames)) or "the script"
            message = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
            self._rehearsal.ending = "unmodelled" if foreign else "failed"
            problem = f"uses {foreign}'s own GPU kernels" if foreign else f"raised {message}"
            self._rehearsal.problem = f"{place} {problem}"
        self._save()
