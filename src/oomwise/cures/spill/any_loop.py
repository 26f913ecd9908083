"""Protects any loop by spilling. A step ends with its optimizer's, or with its backward pass if there is none."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from oomwise._base.errors import say
from oomwise._base.patching import Function, Patches
from oomwise._torch import private_api, tree
from oomwise.cures.batch_finders import is_finding_batch_size
from oomwise.cures.gradient_backup import CLEARED, GradientBackup, leaves_under
from oomwise.cures.recovery import add_note, is_oom
from oomwise.cures.spill import spilling
from oomwise.cures.spill.spilling import Spilling
from oomwise.cures.spill.steps import NOT_READY, Step, StepFollower
from oomwise.probe import hooks
from oomwise.probe.models import modules_under

_is_tracing = torch.compiler.is_dynamo_compiling


class LoopProtection(StepFollower):
    """`applies` says whether it is wanted now: a `Guard` rescues its own steps. `advice` says what else to try."""

    def __init__(self, applies: Callable[[], bool], advice: Callable[[], str] = str) -> None:
        super().__init__()
        self._applies, self._advice, self._patches = applies, advice, Patches()
        self._has_optimizer = self._has_gradients = False

    def applies(self) -> bool:
        return self._applies()

    def install(self) -> None:
        if reason := spilling.why_unavailable():
            say(f"{reason}. Until then, only a step that is repeatable or separable can be rescued")
            return
        hooks.listen_to_modules(self._patches, self)
        self._patches.wrap(torch.autograd, "backward", self._backward)
        optimizers = importlib.import_module("torch.optim.optimizer")
        self._patches.enter_context(optimizers.register_optimizer_step_pre_hook(self._optimizer_started))
        self._patches.enter_context(optimizers.register_optimizer_step_post_hook(self._optimizer_ended))
        self.watch_for_unsupported()

    def gave_up(self, step: Step, error: BaseException, reason: str) -> None:
        add_note(error, f"could not rescue {step.name}: {reason}.{self._advice()}")

    def call_failed(self, step: Step) -> None:
        error = sys.exc_info()[1]
        if Spilling.current is None and error and is_oom(error) and not is_finding_batch_size():
            self._inputs.forget()
            self.gave_up(step, error, NOT_READY)
        step.stop()

    def _backward(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on():
            return original(*args, **kwargs)
        backup = None
        if Spilling.current or spilling.has_spilled_activations():
            with self._barrier:
                backup = self._start_backward([one for _, one in tree.tensors(args[:1] or kwargs.get("tensors"))])
        try:
            result = original(*args, **kwargs)
        except RuntimeError as error:
            if self.step and not self._depth:
                if backup and self.step.has_given_up and not backup.restore():
                    add_note(error, CLEARED)
                self.call_failed(self.step)
            raise
        if self.step and not self._depth:
            self._backward_ended(self.step)
        return result

    def _start_backward(self, losses: list[torch.Tensor]) -> GradientBackup:
        step = self.begin_step(is_evaluation=False)
        step.start()
        # Reentrant checkpointing hides weights from the graph.
        backup = GradientBackup([*leaves_under(*losses), *private_api.own_parameters(*modules_under(*step.models))])
        backup.copy_to_host()
        return backup

    def _backward_ended(self, step: Step) -> None:
        self._has_gradients = True
        self._has_optimizer = self._has_optimizer or private_api.any_optimizer_was_made()
        if self._has_optimizer:
            step.bring_state_back()
        else:
            self.steps += 1
            self.end_step()

    def _optimizer_started(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> hooks.Arguments | None:
        if _is_tracing() or not spilling.has_device():
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not (callable(closure) and self.applies()):
            return None

        @functools.wraps(closure)
        def holding_state(*inner: Any, **named: Any) -> Any:
            result = closure(*inner, **named)
            spilling.hold_state()
            return result

        if "closure" in kwargs:
            return args, kwargs | {"closure": holding_state}
        return (args[0], holding_state, *args[2:]), kwargs

    def _optimizer_ended(self, *_: object) -> None:
        if self._is_on():
            self.steps, self._has_gradients = self.steps + self._has_gradients, False
            self.end_step()


for _method in (LoopProtection._backward, LoopProtection._optimizer_started, LoopProtection._optimizer_ended):
    private_api.hide_from_dynamo(_method.__code__)
