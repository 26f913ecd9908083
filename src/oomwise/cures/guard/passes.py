"""Runs one pass at a time over a batch or some of its rows. A pass that fails leaves no trace but its error."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from oomwise._torch import private_api, tree
from oomwise.cures.guard import modes, moments, recovery
from oomwise.cures.guard.attributes import Attributes
from oomwise.cures.guard.comparison import NotSeparable, Trial
from oomwise.cures.guard.ledger import Additions, Ledger, leaves_under
from oomwise.cures.guard.recompute import Recomputation
from oomwise.cures.guard.sketches import Sketcher
from oomwise.cures.guard.work import BatchWork, PassKind, PassResult, Unrepeatable
from oomwise.probe import events
from oomwise.probe.tracker import Tracker

Take = Callable[[], Any]
_STEPS_OPTIMIZER = "an optimizer steps inside it, and a step cannot be taken back"


@dataclass
class Habits:
    """What earlier steps have shown. `outside_leaves` get gradients without being parameters of the model."""

    ledger: Ledger = field(default_factory=Ledger)
    steady: set[Hashable] = field(default_factory=set)
    walked: set[Hashable] = field(default_factory=set)
    watched_whole: set[Hashable] = field(default_factory=set)
    stateful: weakref.WeakSet[torch.nn.Module] = field(default_factory=weakref.WeakSet)
    outside_leaves: weakref.WeakValueDictionary[int, torch.Tensor] = field(default_factory=weakref.WeakValueDictionary)


class Failed(NamedTuple):
    additions: Additions
    reached_backward: bool


class Passes:
    def __init__(self, habits: Habits, work: BatchWork, modules: list[torch.nn.Module], batch: Any) -> None:
        self._habits, self.work, self.modules = habits, work, modules
        self._batch, self._batch_tensors = tree.in_new_containers(batch), tree.tensors(batch)
        self._parameters = {id(one): one for one in private_api.own_parameters(*modules)}
        self._with_buffers = list(filter(private_api.own_buffers, modules))
        self._devices = {one.device for one in self._parameters.values()}
        self._loss: torch.Tensor | None = None
        self._has_stepped = False
        self.first_error: BaseException | None = None
        self.first_traceback = ""
        self.failures = 0

    def leaves(self) -> list[torch.Tensor]:
        outside = [*self._habits.outside_leaves.values(), *(one for _, one in self._batch_tensors if one.is_leaf)]
        return [one for one in (*self._parameters.values(), *outside) if one.requires_grad] if self.work.trains else []

    def run(self, take: Take, role: PassKind, share: float, windows: int, left_out: Additions) -> PassResult | Failed:
        """A pass for real. `left_out` is what failed passes over these rows have added to gradients already."""
        ledger, moment = self._habits.ledger, None
        ledger.open(self.leaves())
        try:
            with self._precautions(windows), ledger.leaving_out(left_out, self.leaves() if left_out else []):
                moment = self._moment(role is PassKind.WHOLE)
                outcome = self._forward(take, role, windows, moment)
                if self._loss is not None and share:
                    if self._find_outside_leaves(self._loss):
                        ledger.open(self.leaves())
                    self.work.backward(self._loss if share == 1 else self._loss * share, is_real=True)
        except Exception as error:
            if not self.is_noted_as_oom(error):
                raise
        else:
            self._loss = None
            if role is PassKind.WHOLE:
                recovery.retry_on_oom(moment.learn_what_is_steady)
                self._habits.stateful.update(
                    one for one in moment.attributes.owners_that_changed() if isinstance(one, torch.nn.Module)
                )
                self._habits.watched_whole.add(self.work.identity)
            return outcome
        outcome = PassResult(None)
        return self._clean_up(moment)

    def _clean_up(self, moment: moments.Moment | None) -> Failed:
        reached_backward = self._loss is not None
        unknown = [] if self._loss is None else list(map(weakref.ref, self._unknown_leaves(self._loss)))
        self._loss = None
        additions = self._habits.ledger.close_after_failure()
        recovery.drain_autograd()
        if self._has_stepped:
            raise Unrepeatable(_STEPS_OPTIMIZER)
        if any((leaf := reference()) is not None and leaf.grad is not None for reference in unknown):
            raise Unrepeatable("the loss has begun to train a tensor outside the model, which may have its gradient")
        if moment is not None:
            recovery.retry_on_oom(moment.restore)
        return Failed(additions, reached_backward)

    def try_out(self, take: Take, with_gradients: bool, windows: int) -> Trial | None:
        """A pass with dropout off that leaves nothing behind. None if it does not fit."""
        moment, sketcher, mode = recovery.retry_on_oom(lambda: self._moment(False)), Sketcher(), modes.WithoutDropout()
        outcome, objection = None, None
        try:
            sketcher.include(self.leaves())
            with events.unobserved(), self._precautions(windows=1), mode, torch.set_grad_enabled(with_gradients):
                outcome = tree.transform(self._forward(take, PassKind.TRIAL, windows, moment), _to_host)
                if self._loss is not None and with_gradients:
                    self._find_outside_leaves(self._loss)
                    sketcher.include(self.leaves())
                    self.work.backward(self._loss, is_real=False)
            if buffer := moment.changed_buffer():
                objection = f"each pass changes {buffer}"
        except Exception as error:
            outcome = None
            if isinstance(error, Unrepeatable):
                objection = str(error)
            elif not self.is_noted_as_oom(error):
                objection = f"it raises {type(error).__name__} on a part of the batch"
        finally:
            self._loss = None
            sketcher.put_back()
        attribute_shapes = moment.attributes.shapes()
        recovery.drain_autograd()
        recovery.retry_on_oom(moment.restore)
        if objection:
            raise NotSeparable(objection)
        return None if outcome is None else Trial(outcome, sketcher.result(), mode.precisions, attribute_shapes)

    def _forward(self, take: Take, role: PassKind, windows: int, moment: moments.Moment) -> PassResult:
        def rerun() -> None:
            later = self._moment(False)
            try:
                moment.restore()
                self.work.forward(take(), role)
            finally:
                recovery.retry_on_oom(later.restore)

        with Recomputation(windows, rerun, self._lasting()).recording() if windows else contextlib.nullcontext():
            outcome = self.work.forward(take(), role)
        detached: PassResult = tree.detached(outcome)
        self._loss = outcome.loss if self.work.trains else None
        return detached

    def _lasting(self) -> list[torch.Tensor]:
        buffers = (one.tensor for one in moments.watch_buffers(self._with_buffers))
        return [*self._parameters.values(), *buffers]

    def _moment(self, with_batch: bool) -> moments.Moment:
        watched = list(moments.watch_buffers(self._with_buffers))
        # Looking at every module's attributes is too slow for every step.
        is_new = self.work.is_rescuing or self.work.identity not in self._habits.watched_whole
        owners: list[Any] = list(self.modules if is_new else self._habits.stateful)
        if with_batch:
            watched += moments.watch_batch(self.work.identity, self._batch)
        owners += [leaf for _, leaf in tree.leaves(self._batch) if tree.is_opaque(leaf)]
        undos = [moments.save_random_state(self._devices), *self.work.save_state()]
        return moments.Moment(watched, self._habits.steady, undos, Attributes(owners))

    @contextlib.contextmanager
    def _precautions(self, windows: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(self._optimizer_steps))
            if windows:
                stack.enter_context(modes.uncompiled())
            if self.work.is_rescuing:
                stack.enter_context(modes.alone())
            yield

    def _optimizer_steps(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if any(id(one) in self._parameters for group in optimizer.param_groups for one in group["params"]):
            if self.work.is_rescuing:
                raise Unrepeatable(_STEPS_OPTIMIZER)
            self._has_stepped = True

    def _unknown_leaves(self, loss: torch.Tensor) -> list[torch.Tensor]:
        known = set(map(id, self.leaves()))
        return [leaf for leaf in leaves_under(loss) if id(leaf) not in known]

    def _find_outside_leaves(self, loss: torch.Tensor) -> bool:
        """Walking the graph is too slow for every step."""
        if self.work.identity in self._habits.walked and not self.work.is_rescuing:
            return False
        self._habits.walked.add(self.work.identity)
        found = self._unknown_leaves(loss)
        self._habits.outside_leaves.update({id(leaf): leaf for leaf in found})
        return bool(found)

    def is_noted_as_oom(self, error: Exception) -> bool:
        if not recovery.is_oom(error):
            return False
        events.notify(Tracker.error_raised, error)
        events.notify(Tracker.rescue_started)
        self.failures, self.work.is_rescuing = self.failures + 1, True
        text = recovery.let_go_of_frames(error)
        if self.first_error is None:
            self.first_error, self.first_traceback = error, text
        return True


def _to_host(_: tree.Path, leaf: Any) -> Any:
    return moments.host_copy(leaf) if isinstance(leaf, torch.Tensor) else leaf
