"""Defines what counts as a training step and as evaluation, for both `oomwise run` and `oomwise fit`."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from oomwise._torch import private_api
from oomwise.evidence.records import GradPass
from oomwise.probe.attributes import function_name, type_name
from oomwise.probe.tensors import read
from oomwise.probe.user_frames import user_frame, user_location

_MOST_SITES = 64
_PASSES_FOLLOWED = 8
# Past this many backward passes, the optimizer must be stepping where its hooks do not run.
_LONGEST_ACCUMULATION = 1024


class StepCounter:
    """Counts training steps. A step ends with `optimizer.step()`, or with `backward()` if there is no optimizer."""

    def __init__(self) -> None:
        self.count = 0
        self.backward_passes = 0  # in the step in progress
        self.running_optimizer: str | None = None
        self._stepped: set[int] = set()
        self._optimizer_is_unseen = False

    @property
    def phase_after_backward(self) -> str:
        """Returns `optimizer` inside `optimizer.step(closure)`, where Lightning runs its passes, or else `other`."""
        return "optimizer" if self.running_optimizer else "other"

    def backward_ended(self, has_optimizer: bool) -> bool:
        """Returns whether this backward pass ends a step."""
        self.backward_passes += 1
        self._optimizer_is_unseen |= self.backward_passes >= _LONGEST_ACCUMULATION
        return self._count_if(self._optimizer_is_unseen or not has_optimizer)

    def optimizer_started(self, optimizer: object) -> None:
        self.running_optimizer = type_name(type(optimizer))

    def optimizer_ended(self, optimizer: object) -> bool:
        """Returns whether it ends a step. Optimizers that share a backward pass, or wrap each other, make one step."""
        steps_again = self.running_optimizer is not None and id(optimizer) in self._stepped
        ends_step = self.backward_passes > 0 or not self._stepped or steps_again
        self.running_optimizer, self._optimizer_is_unseen = None, False
        if ends_step:
            self._stepped.clear()
        self._stepped.add(id(optimizer))
        return self._count_if(ends_step)

    def _count_if(self, ends_step: bool) -> bool:
        if ends_step:
            self.count += 1
            self.backward_passes = 0
        return ends_step


def is_evaluation(model: torch.nn.Module, inputs: list[tuple[str, Any]], is_trainable: bool) -> bool | None:
    """Returns whether a model's call is evaluation. None if it builds a graph in eval mode, which may be either."""
    if not torch.is_grad_enabled():
        return True
    if getattr(model, "training", True) or any(read(tensor, "requires_grad") for _, tensor in inputs):
        return False
    return None if is_trainable else True


@dataclass
class _CallSite:
    record: GradPass
    passes: int = 0
    reached_by_backward: bool = False

    def mark(self, _: object) -> None:
        self.reached_by_backward = True


private_api.hide_from_dynamo(_CallSite.mark.__code__)


class EvalModeGraphs:
    """Records each place where a model in eval mode builds a graph that no backward pass uses.

    Some jobs train in eval mode, or take gradients of their inputs, and only a hook on the graph can tell.
    """

    def __init__(self, write: Callable[[object], None]) -> None:
        self._write = write
        self._sites: dict[tuple[str, str | None], _CallSite] = {}
        self._current: _CallSite | None = None

    def looks_like_evaluation(self, model: str, step: int, index: int) -> bool:
        """Returns False once a backward pass has used a graph that was built at the calling line."""
        location = user_location()
        site = self._sites.get((model, location))
        if site is None:
            if len(self._sites) >= _MOST_SITES:
                return True
            frame = user_frame()
            record = GradPass(step, index, model, location, function_name(frame.f_code) if frame else None)
            site = self._sites[model, location] = _CallSite(record)
            self._write(record)
        site.passes += 1
        self._current = site if site.passes <= _PASSES_FOLLOWED else None
        return not site.reached_by_backward

    def follow(self, outputs: Iterable[Any]) -> None:
        """Hooks the graph of the call's outputs, to learn whether a backward pass reaches it."""
        site, self._current = self._current, None
        if site is None or site.reached_by_backward:
            return
        nodes = [node for output in outputs if (node := read(output, "grad_fn")) is not None]
        for node in nodes:
            node.register_prehook(site.mark)
        if not nodes:  # the model turns gradients off itself
            self._withdraw(site)

    def withdraw_used(self) -> None:
        """Records that the graphs which a backward pass has reached were needed after all."""
        for site in self._sites.values():
            if site.reached_by_backward:
                self._withdraw(site)

    def _withdraw(self, site: _CallSite) -> None:
        if not site.record.used:
            site.record = dataclasses.replace(site.record, used=True)
            self._write(site.record)
