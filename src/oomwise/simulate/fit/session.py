"""Puts the parts of a shape-only run in place, and writes its result however it ends."""

import atexit
import multiprocessing.util
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from oomwise._base.patching import Function, Patches
from oomwise._torch import simulation_api
from oomwise.evidence.rehearsal import Rehearsal, RehearsalPlan
from oomwise.probe.user_frames import user_location
from oomwise.simulate import cuda_api
from oomwise.simulate.adoption import Adoption
from oomwise.simulate.fit import autocast, reads
from oomwise.simulate.fit.files import FileGuard
from oomwise.simulate.fit.ledger import RehearsalLedger
from oomwise.simulate.fit.observer import Observer
from oomwise.simulate.fit.shapes import ShapeOnly
from oomwise.simulate.fit.weights import Weights
from oomwise.simulate.placement import Placement

# Their kernels are launched past the dispatcher, so a rehearsal can neither run them nor see their shapes.
_FOREIGN_KERNELS = ("triton", "flash_attn", "xformers", "apex", "deepspeed", "cupy", "liger_kernel", "unsloth")


class Session:
    def __init__(self, plan: RehearsalPlan, files: FileGuard) -> None:
        self._plan, self._files = plan, files
        self._rehearsal = Rehearsal()
        self._ledger = RehearsalLedger(plan.card.total_memory, self._rehearsal)
        self._patches = Patches()

    def begin(self, adapt_libraries: Callable[[Patches, RehearsalLedger, Callable[[str], NoReturn]], None]) -> None:
        plan, patches, ledger = self._plan, self._patches, self._ledger
        mode = ShapeOnly(ledger, plan.card, self._give_up)
        placement = Placement(mode, always_claims_cuda=True)
        placement.install(patches)
        cuda_api.install_device(patches, placement, plan.card, True)
        cuda_api.install_counters(patches, ledger)
        cuda_api.install_distributed(patches)
        Observer(ledger, mode, plan.steps, self._end).install(patches)
        Adoption(mode).follow_calls(patches)
        Weights(mode.values, self._files, self._end).install(patches)
        reads.install(patches, mode.values)
        mode.kernels.install()
        autocast.install(patches)
        torch.backends.mha.set_fastpath_enabled(False)  # it makes nested tensors, which have no shape
        simulation_api.turn_compiler_off(patches)
        patches.wrap(torch, "compile", self._compile)
        adapt_libraries(patches, ledger, self._give_up)
        atexit.register(self._at_exit)
        multiprocessing.util.Finalize(
            None, self._at_exit, exitpriority=0
        )  # a child of `multiprocessing` skips `atexit`
        mode.__enter__()  # type: ignore[no-untyped-call]

    def _compile(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], torch.nn.Module):
            self._ledger.note_feature("torch.compile")
        return original(*args, **kwargs)

    def _save(self) -> None:
        self._ledger.settle()
        if len(self._ledger.indices_named) > 1:
            self._ledger.note_feature("several GPUs")
        self._rehearsal.guesses = list(reads.guesses)
        self._rehearsal.save(self._plan.result_path())

    def _end(self, ending: str) -> NoReturn:
        """At once, since a `finally` or an exit handler is where scripts save their weights."""
        self._rehearsal.ending = ending
        self._save()
        os._exit(0)

    def _give_up(self, kernel: str) -> NoReturn:
        location = user_location()
        self._rehearsal.problem = f"{location} uses {kernel}" if location else f"it uses {kernel}"
        self._end("unmodelled")

    def _at_exit(self) -> None:
        if (error := getattr(sys, "last_value", None)) is not None:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            modules = [frame.f_globals.get("__name__", "") for frame in frames]
            modules += [error.name or ""] if isinstance(error, ImportError) else []
            packages = (module.partition(".")[0] for module in modules)
            foreign = next((package for package in packages if package in _FOREIGN_KERNELS), None)
            place = user_location(reversed(frames)) or "it"
            message = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
            self._rehearsal.ending = "unmodelled" if foreign else "failed"
            self._rehearsal.problem = (
                f"{place} uses {foreign}'s own kernels" if foreign else f"{place} raised {message}"
            )
        self._save()
