"""Protects a loop that cannot be run again from outside. It gets ready to spill only in the steps that may run out."""

import functools
import importlib
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from oomwise._base.errors import say
from oomwise._base.fault_barrier import FaultBarrier
from oomwise._base.import_hooks import when_imported
from oomwise._base.patching import Patches, patch
from oomwise._base.sizes import MIB
from oomwise._torch import private_api
from oomwise.cures.guard.recovery import add_note, is_oom
from oomwise.cures.spill import device_memory, spilling
from oomwise.cures.spill.known_inputs import Call, KnownInputs
from oomwise.cures.spill.spilling import Spilling, describe_moved
from oomwise.evidence.records import Rescue
from oomwise.probe import events, hooks
from oomwise.probe.tracker import Tracker

# The rest is for fragmentation and for kernels' workspaces.
_NEAR_LIMIT_SHARE = 0.85
_SEGMENT_BYTES = 20 * MIB
_MOST_CALLS_IN_A_STEP = 256
_COMPILED = "code from torch.compile allocates outside PyTorch's operators"
_CAPTURED = "a CUDA graph keeps the addresses of its tensors"
_is_tracing = torch.compiler.is_dynamo_compiling


def _why_unsupported(model: torch.nn.Module) -> str | None:
    names = {kind.__name__ for kind in type(model).__mro__}
    if "OptimizedModule" in names or private_api.is_compiled_in_place(model):
        return _COMPILED
    if "DeepSpeedEngine" in names:
        return "DeepSpeed allocates and communicates outside PyTorch's operators"
    is_threaded = isinstance(model, torch.nn.DataParallel) and len(model.device_ids) > 1
    return "DataParallel runs the model in threads of its own" if is_threaded else None


class _Step(Spilling):
    """From a model's call to the optimizer's step, or from a call without gradients to the next call."""

    def __init__(self, loop: "LoopProtection", is_evaluation: bool) -> None:
        super().__init__()
        self._loop, self.is_evaluation = loop, is_evaluation
        self.name = "an evaluation batch" if is_evaluation else f"step {loop.steps + 1:,}"
        self.calls: list[Call] = []
        self.starts = {one: device_memory.read_counters(one) for one in loop.devices if device_memory.is_in_use(one)}
        self.limits = {one: device_memory.limit_bytes(one, start.reserved_bytes) for one, start in self.starts.items()}
        self.was_known_too_large = self.has_failed = False

    def first_failure(self, error: BaseException) -> None:
        events.notify(Tracker.error_raised, error)

    def gave_up(self, error: BaseException, reason: str) -> None:
        self.has_failed = True
        tried = " and ".join(filter(None, ["released caches", describe_moved(self.moved_bytes)]))
        add_note(error, f"could not rescue {self.name}: {reason}. It had {tried}.")

    def stop(self) -> None:
        self._loop.step = None
        was_ready = Spilling.current is self
        super().stop()
        if was_ready and not self.has_failed:
            self._loop.learn(self)


class LoopProtection:
    """`applies` says whether it is wanted now: a `Guard` rescues its own steps."""

    def __init__(self, applies: Callable[[], bool]) -> None:
        self._applies, self._patches = applies, Patches()
        self._barrier = FaultBarrier("protecting steps by spilling")
        self._inputs = KnownInputs()
        self._thread = threading.current_thread()
        self._depth = self._known_rescues = 0
        self._has_optimizer = self._has_gradients = False
        self._highest: dict[str, tuple[int, int]] = {}  # each device's floor, and its allocator's retries
        self.step: _Step | None = None
        self.steps = 0
        self.devices: set[str] = set()

    def install(self) -> None:
        if reason := spilling.why_unavailable():
            say(f"{reason}. Until then, only the steps of Guard, Trainer and Lightning are protected")
            return
        hooks.listen_to_modules(self._patches, self)
        patch(torch.autograd, "backward", hooks.around(self._backward_started, self._backward_ended))
        optimizers = importlib.import_module("torch.optim.optimizer")
        self._patches.enter_context(optimizers.register_optimizer_step_pre_hook(self._optimizer_started))
        self._patches.enter_context(optimizers.register_optimizer_step_post_hook(self._optimizer_ended))
        patch(torch.cuda.CUDAGraph, "capture_begin", hooks.around(lambda *_: self._refuse(_CAPTURED)))
        when_imported("torch._dynamo", self._watch_compiler)

    def _watch_compiler(self, dynamo: ModuleType) -> None:
        dynamo.callback.on_compile_start(lambda *_: self._refuse(_COMPILED))

    def _refuse(self, reason: str) -> None:
        if self._barrier.is_on and self._applies():
            self._barrier.is_on = False
            self._end_step()
            say(f"{reason}, so steps cannot be protected by spilling. The job goes on without that")

    def _is_on(self) -> bool:
        """One thread is followed at a time. What runs in a backward pass is part of the step in progress."""
        is_outside = not _is_tracing() and private_api.current_backward_id() == -1
        is_free = not self._depth and (self.step is None or self.step.is_evaluation or not self._thread.is_alive())
        return (
            is_outside
            and self._barrier.is_on
            and (is_free or self._thread == threading.current_thread())
            and self._applies()
        )

    def call_started(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> hooks.Arguments:
        if self._depth:
            self._depth += self._thread == threading.current_thread()
        elif self._is_on() and spilling.has_device() and not private_api.is_jit_tracing():
            with self._barrier, private_api.no_torch_function():
                if next(module.parameters(), None) is not None:  # and not a loss or a transform
                    self._model_called(module, (args, kwargs))
        return args, kwargs

    def call_ended(self, has_failed: bool) -> None:
        if not self._depth or self._thread != threading.current_thread():
            return
        self._depth -= 1
        if not self._depth and (step := self.step):
            if has_failed and Spilling.current is None and (error := sys.exc_info()[1]) and is_oom(error):
                self._inputs.forget()
                add_note(error, f"{step.name} was not ready to spill, since earlier inputs of its size had fitted.")
            if has_failed:
                step.stop()

    def _model_called(self, model: torch.nn.Module, arguments: Any) -> None:
        if reason := _why_unsupported(model):
            self._refuse(reason)
            return
        is_main = threading.current_thread() is threading.main_thread()
        if self._thread != threading.current_thread() and not (
            is_main or torch.is_grad_enabled()
        ):  # it may only prepare batches
            return
        # An evaluation has lasted until now for the sake of its loss.
        if self.step and (self.step.is_evaluation or not self._thread.is_alive()):
            self.step.stop()
        self._thread, self._depth = threading.current_thread(), 1
        if self.step is None:
            self.devices = self.devices or device_memory.devices_in_use()
            self.step = _Step(self, is_evaluation=not torch.is_grad_enabled())
        step, call = self.step, self._inputs.describe(model, arguments)
        step.calls += [call] * (len(step.calls) < _MOST_CALLS_IN_A_STEP)
        step.may_spill_state = True
        if ceilings := self._inputs.ceilings(call):
            step.expect(ceilings)
            step.was_known_too_large = True
        if Spilling.current is step or ceilings or self._may_run_out(step, call):
            step.start()
        else:
            spilling.switch_thread()

    def _may_run_out(self, step: _Step, call: Call) -> bool:
        if (needs := self._inputs.needs(call)) is None or spilling.has_spilled_activations():
            return True
        tight = [self._is_tight(step, device, needs.get(device, 0)) for device in step.starts]
        return any(tight)

    def _is_tight(self, step: _Step, device: str, need_bytes: int) -> bool:
        start, now, limit_bytes = step.starts[device], device_memory.read_counters(device), step.limits[device]
        need_bytes += _SEGMENT_BYTES
        floor_bytes, retries = self._highest.get(device, (start.allocated_bytes, 0))
        self._highest[device] = max(floor_bytes, start.allocated_bytes), now.retries
        # What has come to stay may lie in the cached blocks that the step used to take.
        may_be_fragmented = start.allocated_bytes > floor_bytes and start.reserved_bytes + need_bytes > limit_bytes
        is_near_limit = start.allocated_bytes + need_bytes > _NEAR_LIMIT_SHARE * limit_bytes
        is_longer = now.allocated_bytes > start.allocated_bytes + need_bytes  # as when a cell is called more often
        return is_near_limit or may_be_fragmented or is_longer or now.retries > retries

    def _backward_started(self, *_: object) -> None:
        if self._is_on() and (Spilling.current or spilling.has_spilled_activations()):
            self._thread = threading.current_thread()
            self.step = self.step or _Step(self, is_evaluation=False)
            self.step.start()

    def _backward_ended(self, *_: object) -> None:
        if self._is_on() and self.step and not self._depth:
            self._has_gradients = True
            self._has_optimizer = self._has_optimizer or private_api.any_optimizer_was_made()
            if self._has_optimizer:
                self.step.bring_state_back()
            else:
                self.steps += 1
                self._end_step()

    def _hold_state(self) -> None:
        spiller = self.step or Spilling()  # a step that failed may have left it on the host
        spiller.bring_state_back()
        spiller.may_spill_state = False

    def _optimizer_started(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> hooks.Arguments | None:
        if _is_tracing() or not spilling.has_device():
            return None
        self._hold_state()
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not (callable(closure) and self._applies()):
            return None

        @functools.wraps(closure)
        def holding_state(*inner: Any, **named: Any) -> Any:
            result = closure(*inner, **named)
            self._hold_state()
            return result

        if "closure" in kwargs:
            return args, kwargs | {"closure": holding_state}
        return (args[0], holding_state, *args[2:]), kwargs

    def _optimizer_ended(self, *_: object) -> None:
        if self._is_on():
            self.steps, self._has_gradients = self.steps + self._has_gradients, False
            self._end_step()

    def _end_step(self) -> None:
        if self.step:
            self.step.stop()

    def learn(self, step: _Step) -> None:
        """Notes what a step that was ready to spill has needed, and reports it if it was rescued."""
        with self._barrier:
            self.devices |= step.peaks.keys()
            needs = dict(step.peaks)
            for device, start in step.starts.items():
                peak_bytes = device_memory.read_counters(device).peak_bytes
                highest_bytes = max(step.peaks[device], peak_bytes * (peak_bytes > start.peak_bytes))
                needs[device] = max(0, highest_bytes - start.allocated_bytes)
            for call in dict.fromkeys(step.calls):
                self._inputs.add(call, needs, step.ceilings if step.failures else {})
            if step.failures or step.moved_bytes:
                self._report(step)

    def _report(self, step: _Step) -> None:
        moved_bytes = step.moved_bytes.total()
        events.notify(Tracker.rescued, Rescue(0, 0, 1, 0, step.failures, step.is_evaluation, spilled_bytes=moved_bytes))
        trouble = "ran out of memory"
        if step.was_known_too_large:
            self._known_rescues += 1
            if self._known_rescues.bit_count() != 1:  # it may be every step, so say it ever more rarely
                return
            trouble = f"is as large as one that ran out of memory ({self._known_rescues:,} so far)"
        what = describe_moved(step.moved_bytes) or "released caches"
        say(f"{step.name} {trouble}; {what}, which took {step.seconds:.2f} s")


for _method in (
    LoopProtection.call_started,
    LoopProtection.call_ended,
    LoopProtection._optimizer_started,
    LoopProtection._optimizer_ended,
):
    private_api.hide_from_dynamo(_method.__code__)
