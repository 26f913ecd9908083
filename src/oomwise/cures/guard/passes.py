"""Runs one pass at a time over a batch or some of its rows. A pass that fails leaves no trace but its error."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from oomwise._torch import private_api, tree
from oomwise.cures.guard import distributed, offloading
from oomwise.cures.guard.check_conditions import CheckConditions
from oomwise.cures.guard.gradients import Additions, GradientProjection, PartialGradients, leaves_under
from oomwise.cures.guard.merging import CheckResult
from oomwise.cures.guard.recompute import Recomputation, uncompiled
from oomwise.cures.guard.recovery import drain_autograd, drop_traceback, is_oom, retry_on_oom
from oomwise.cures.guard.rollback import RollbackPoint, buffers_of, host_copy, tensors_of_batch
from oomwise.cures.guard.work import BatchWork, CannotRecompute, CannotRetry, NotSeparable, PassKind, PassResult
from oomwise.cures.spill import spilling
from oomwise.probe import events
from oomwise.probe.tracker import Tracker

Take = Callable[[], Any]
_OPTIMIZER_STEPPED = "an optimizer steps during the forward or backward pass, which cannot be undone"
# A pass has W windows. With 0 it runs as it is, and from 1 it may spill. With more, 1/W of its activations are kept.
AS_IS, SPILLING = 0, 1


@dataclass
class StepCache:
    """What earlier steps have found out, and is too slow to find at every step."""

    gradients: PartialGradients = field(default_factory=PartialGradients)
    read_only: set[Hashable] = field(default_factory=set)
    # The identities of the work whose graph has been walked, and of that which has run on a whole batch.
    walked: set[Hashable] = field(default_factory=set)
    run_whole: set[Hashable] = field(default_factory=set)
    stateful_modules: weakref.WeakSet[torch.nn.Module] = field(default_factory=weakref.WeakSet)
    # Tensors that get gradients without being parameters of the model.
    outside_leaves: weakref.WeakValueDictionary[int, torch.Tensor] = field(default_factory=weakref.WeakValueDictionary)
    # Those of the last pass that spilled.
    ceilings: dict[str, int] = field(default_factory=dict)


class FailedPass(NamedTuple):
    additions: Additions
    reached_backward: bool


class PassRunner:
    def __init__(self, cache: StepCache, work: BatchWork, modules: list[torch.nn.Module], batch: Any) -> None:
        self._cache, self.work, self.modules = cache, work, modules
        self._batch, self._batch_tensors = tree.in_new_containers(batch), tree.tensors(batch)
        self._parameters = {id(one): one for one in private_api.own_parameters(*modules)}
        self._with_buffers = list(filter(private_api.own_buffers, modules))
        self._devices = {one.device for one in self._parameters.values()}
        parallel = [one for one in modules if isinstance(one, torch.nn.DataParallel) and len(one.device_ids) > 1]
        self._devices |= {torch.device(one.src_device_obj.type, index) for one in parallel for index in one.device_ids}
        self.is_threaded, self.can_recompute = bool(parallel), work.trains and not parallel
        self.spilled_bytes = Counter[str]()
        self._loss: torch.Tensor | None = None
        self._has_stepped = False
        self.first_error: BaseException | None = None
        self.first_traceback = ""
        self.failures = 0

    @property
    def can_spill(self) -> bool:
        return spilling.has_device() and not (self.is_threaded or spilling.why_unavailable())

    def leaves(self) -> list[torch.Tensor]:
        """Returns the tensors that are known to get gradients."""
        outside = [*self._cache.outside_leaves.values(), *(one for _, one in self._batch_tensors if one.is_leaf)]
        return [one for one in (*self._parameters.values(), *outside) if one.requires_grad] if self.work.trains else []

    def run(
        self, take: Take, kind: PassKind, loss_weight: float, windows: int, already_added: Additions
    ) -> PassResult | FailedPass:
        """Runs a pass whose gradients count, skipping what failed passes over these rows have `already_added`."""
        gradients, point = self._cache.gradients, None
        gradients.start_pass(self.leaves())
        try:
            skipping = gradients.skipping(already_added, self.leaves() if already_added else [])
            with self._pass_context(windows, kind), skipping:
                point = self._rollback_point(kind is PassKind.WHOLE)
                result = self._forward(take, kind, windows, point)
                if self._loss is not None and loss_weight:
                    if self._find_outside_leaves(self._loss):
                        gradients.start_pass(self.leaves())
                    self.work.backward(self._loss if loss_weight == 1 else self._loss * loss_weight, is_real=True)
        except CannotRecompute:
            self.can_recompute = False
        except Exception as error:
            if not self.record_if_oom(error):
                raise
        else:
            self._loss = None
            if kind is PassKind.WHOLE:
                retry_on_oom(point.update_read_only)
                self._cache.stateful_modules.update(
                    one for one in point.attributes.owners_that_changed() if isinstance(one, torch.nn.Module)
                )
                self._cache.run_whole.add(self.work.identity)
            return result
        result = PassResult(None)  # frees the failed pass's outputs
        return self._clean_up(point)

    def _clean_up(self, point: RollbackPoint | None) -> FailedPass:
        reached_backward = self._loss is not None
        unknown = [] if self._loss is None else list(map(weakref.ref, self._unknown_leaves(self._loss)))
        self._loss = None
        additions = self._cache.gradients.end_failed_pass()
        drain_autograd()
        if self._has_stepped:
            raise CannotRetry(_OPTIMIZER_STEPPED)
        if any((leaf := reference()) is not None and leaf.grad is not None for reference in unknown):
            raise CannotRetry("the failed pass may have added to the gradient of a tensor outside the model")
        if point is not None:
            retry_on_oom(point.restore)
        return FailedPass(additions, reached_backward)

    def run_check(self, take: Take, windows: int, is_strict: bool) -> CheckResult | None:
        """Runs a pass under the check's conditions, and undoes all that it did. Returns None if it does not fit."""
        point = retry_on_oom(lambda: self._rollback_point(False))
        projection, conditions = GradientProjection(), CheckConditions(in_float32=is_strict)
        result, objection = None, None
        try:
            projection.divert(self.leaves())
            with events.unobserved(), self._pass_context(SPILLING, PassKind.CHECK), conditions.applied():
                result = tree.transform(self._forward(take, PassKind.CHECK, windows, point), _to_host)
                if self._loss is not None:
                    self._find_outside_leaves(self._loss)
                    projection.divert(self.leaves())
                    self.work.backward(self._loss, is_real=False)
            if is_strict:
                buffer = point.changed_buffer()
                objection = f"each forward pass changes {buffer}" if buffer else conditions.objection
        except Exception as error:
            result = None
            if isinstance(error, CannotRecompute):
                pass
            elif isinstance(error, CannotRetry):
                objection = str(error)
            elif not self.record_if_oom(error):
                objection = f"the step raises {type(error).__name__} on a part of the batch"
        finally:
            self._loss = None
            projection.restore()
        attribute_shapes = point.attributes.shapes()
        drain_autograd()
        retry_on_oom(point.restore)
        if objection:
            raise NotSeparable(objection)
        if result is None:
            return None
        return CheckResult(
            result, projection.result(), attribute_shapes, conditions.result_shapes, conditions.selection_sizes
        )

    def _forward(self, take: Take, kind: PassKind, windows: int, point: RollbackPoint) -> PassResult:
        def rerun() -> None:
            later = self._rollback_point(False)
            try:
                point.restore()
                self.work.forward(take(), kind)
            finally:
                retry_on_oom(later.restore)

        with contextlib.ExitStack() as stack:
            if windows > SPILLING:
                stack.enter_context(Recomputation(windows, rerun, self._model_tensors()).recording())
            result = self.work.forward(take(), kind)
        detached: PassResult = tree.detached(result)
        self._loss = result.loss if self.work.trains else None
        return detached

    def _model_tensors(self) -> list[torch.Tensor]:
        return [*self._parameters.values(), *(one.tensor for one in buffers_of(self._with_buffers))]

    def _rollback_point(self, with_batch: bool) -> RollbackPoint:
        tensors = list(buffers_of(self._with_buffers))
        # Looking at every module's attributes is too slow for every step.
        is_new = self.work.is_rescuing or self.work.identity not in self._cache.run_whole
        owners: list[Any] = list(self.modules if is_new else self._cache.stateful_modules)
        if with_batch:
            tensors += tensors_of_batch(self.work.identity, self._batch)
        owners += [leaf for _, leaf in tree.leaves(self._batch) if tree.is_opaque(leaf)]
        undos = [*self.work.save_state(), *offloading.save_state()]
        return RollbackPoint(tensors, owners, self._devices, self._cache.read_only, undos)

    @contextlib.contextmanager
    def _pass_context(self, windows: int, kind: PassKind) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(self._on_optimizer_step))
            if windows or kind is not PassKind.WHOLE:  # a CUDA graph would overwrite the gradients of the last part
                stack.enter_context(uncompiled())
            if windows and self.can_spill:
                stack.enter_context(self._spilling(kind))
            if self.work.is_rescuing:
                stack.enter_context(distributed.forbid_collectives())
            yield

    @contextlib.contextmanager
    def _spilling(self, kind: PassKind) -> Iterator[None]:
        spiller = spilling.Spilling()
        if self.first_error is None and kind is PassKind.WHOLE:  # it is known to be too large
            spiller.expect(self._cache.ceilings)
        spiller.start()
        try:
            yield
        finally:
            spiller.stop()
        if kind is not PassKind.CHECK:
            self.spilled_bytes += spiller.moved_bytes
            self._cache.ceilings = spiller.ceilings if kind is PassKind.WHOLE else self._cache.ceilings

    def _on_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if any(id(one) in self._parameters for group in optimizer.param_groups for one in group["params"]):
            if self.work.is_rescuing:
                raise CannotRetry(_OPTIMIZER_STEPPED)
            self._has_stepped = True

    def _unknown_leaves(self, loss: torch.Tensor) -> list[torch.Tensor]:
        known = set(map(id, self.leaves()))
        return [leaf for leaf in leaves_under(loss) if id(leaf) not in known]

    def _find_outside_leaves(self, loss: torch.Tensor) -> bool:
        """Returns whether the graph has new leaves outside the model. It checks only at first, and in rescues."""
        if self.work.identity in self._cache.walked and not self.work.is_rescuing:
            return False
        self._cache.walked.add(self.work.identity)
        found = self._unknown_leaves(loss)
        self._cache.outside_leaves.update({id(leaf): leaf for leaf in found})
        return bool(found)

    def record_if_oom(self, error: Exception) -> bool:
        """Returns whether the error is an OOM. If so, it records it and frees what its traceback holds."""
        if not is_oom(error):
            return False
        events.notify(Tracker.error_raised, error)
        events.notify(Tracker.rescue_started)
        self.failures, self.work.is_rescuing = self.failures + 1, True
        text = drop_traceback(error)
        if self.first_error is None:
            self.first_error, self.first_traceback = error, text
        return True


def _to_host(_: tree.Path, leaf: Any) -> Any:
    return host_copy(leaf) if isinstance(leaf, torch.Tensor) else leaf
