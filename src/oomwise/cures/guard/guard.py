"""`oomwise.Guard`, and the runner of steps that it shares with each framework's protection."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar

import torch
from torch.nn.parallel import DistributedDataParallel

from oomwise._base.errors import OomwiseError, say
from oomwise._torch import tree
from oomwise.cures.guard import distributed
from oomwise.cures.guard.layouts import CUSTOM, BatchLayout, FailedShapes
from oomwise.cures.guard.passes import PassRunner, StepCache
from oomwise.cures.guard.recovery import add_note
from oomwise.cures.guard.rescue import BatchRescue
from oomwise.cures.guard.separability import SeparabilityCheck, SplitOptions
from oomwise.cures.guard.work import BatchWork, CannotRetry, PassKind, PassResult
from oomwise.cures.spill.spilling import Spilling, stop_spilling
from oomwise.probe import events
from oomwise.probe.models import modules_under
from oomwise.probe.tracker import Tracker


class Guard:
    """Runs a forward and backward pass that survives running out of memory, with the same gradients.

    model: what is trained, with its DDP wrapper if it has one.
    weight: `weight(part)` counts what the loss is a mean over, such as the part's tokens. By default, its rows.
    scaler: a `GradScaler`.
    separable: whether the rows of a batch are independent. True splits a batch first. By default it is split
        last, after a check.
    backward: called in place of `loss.backward()`. With Accelerate, pass `accelerator.backward`.
    count_rows, take_rows: for a batch with a layout of your own. `take_rows(batch, [0, 2])` returns those rows.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        weight: Callable[[Any], Any] | None = None,
        scaler: Any = None,
        separable: bool | None = None,
        backward: Callable[[torch.Tensor], object] | None = None,
        count_rows: Callable[[Any], int] | None = None,
        take_rows: Callable[[Any, list[int]], Any] | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise OomwiseError(f"Guard got a {type(model).__name__}: pass the torch.nn.Module that is trained")
        if (count_rows is None) != (take_rows is None):
            raise OomwiseError("a layout of your own needs both count_rows= and take_rows=: pass the other one too")
        if scaler is not None and backward is not None:
            raise OomwiseError("scaler= with backward= could scale the loss twice: scale it inside backward= only")
        layout_of = functools.partial(_custom_layout, count_rows, take_rows) if count_rows and take_rows else None
        self._model = model
        self._backward = backward or functools.partial(_scaled_backward, scaler)
        self._runner = StepRunner(SplitOptions(weight, separable, layout_of))
        if reason := self._runner.why_unsupported(model):
            raise OomwiseError(f"{reason}: call backward() yourself, after oomwise.protect()")

    def backward(self, loss_fn: Callable[[Any], torch.Tensor], batch: Any) -> torch.Tensor:
        """Leaves the gradients of `loss_fn(batch).backward()`, and returns the detached loss.

        After an OOM, `loss_fn` is called again, also on parts of the batch.
        """
        loss = self._runner.run([self._model], _LossFunction(loss_fn, self._backward), batch).loss
        assert loss is not None
        return loss


class _LossFunction(BatchWork):
    is_known_mean = True

    def __init__(self, loss_fn: Callable[[Any], torch.Tensor], backward: Callable[[torch.Tensor], object]) -> None:
        self._loss_fn, self._backward = loss_fn, backward
        self.identity = _code_of(loss_fn)

    def forward(self, part: Any, kind: PassKind) -> PassResult:
        loss = self._loss_fn(part)
        if not isinstance(loss, torch.Tensor):
            raise OomwiseError(f"loss_fn returned a {type(loss).__name__}: have it return the loss, as a tensor")
        return PassResult(loss)

    def backward(self, loss: torch.Tensor, is_real: bool) -> None:
        self._backward(loss)


def _code_of(function: Any) -> Hashable:
    """Identifies a function by its code, since a lambda in a loop is a new object at every step."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", None) or type(function).__qualname__


def _scaled_backward(scaler: Any, loss: torch.Tensor) -> None:
    (loss if scaler is None else scaler.scale(loss)).backward()


def _custom_layout(
    count_rows: Callable[[Any], int], take_rows: Callable[[Any, list[int]], Any], batch: Any
) -> BatchLayout:
    return BatchLayout(CUSTOM, count_rows(batch), lambda rows: take_rows(batch, list(rows)))


class StepRunner:
    """Runs one model's batches, rescues those that run out of memory, and keeps what it learns for later ones."""

    steps_in_progress: ClassVar[int] = 0

    def __init__(self, options: SplitOptions | None = None) -> None:
        self._cache, self._failed_shapes = StepCache(), FailedShapes()
        self._separability = SeparabilityCheck(options or SplitOptions(), self._failed_shapes)
        self._unsupported: weakref.WeakKeyDictionary[torch.nn.Module, str | None] = weakref.WeakKeyDictionary()
        self._batches = self._batches_known_too_large = 0
        weakref.finalize(self, self._cache.gradients.unhook)

    def why_unsupported(self, model: torch.nn.Module) -> str | None:
        if model not in self._unsupported:
            self._unsupported[model] = distributed.why_unsupported(model.modules())
        return self._unsupported[model]

    def run(self, roots: list[torch.nn.Module], work: BatchWork, batch: Any) -> PassResult:
        """Returns the whole batch's result, detached. `roots` are the modules that the work may change."""
        modules = modules_under(*roots)
        self._batches += 1
        with contextlib.ExitStack() as stack:
            for module in modules if distributed.has_process_group() else ():
                if isinstance(module, DistributedDataParallel):
                    if reason := distributed.why_unsupported([module]):
                        raise OomwiseError(f"{reason}: call backward() yourself")
                    sync = distributed.DeferredSync(module)
                    stack.enter_context(sync.step(work.trains))
                    work.peer_checks = [*work.peer_checks, sync.check_peers] if work.trains else []
            stack.enter_context(self._in_progress())
            with _cut_from_upstream(batch) as own_batch:
                return self._run_on_this_rank(PassRunner(self._cache, work, modules, own_batch), own_batch)

    @contextlib.contextmanager
    def _in_progress(self) -> Iterator[None]:
        stop_spilling()  # a loop's own protection would hide the OOM, even from a user who wants a split
        StepRunner.steps_in_progress += 1
        try:
            yield
        finally:
            StepRunner.steps_in_progress -= 1
            self._cache.gradients.end_pass()
            Spilling().bring_state_back()

    def _run_on_this_rank(self, passes: PassRunner, batch: Any) -> PassResult:
        rescue, leaves = BatchRescue(passes, self._separability, self._failed_shapes, batch), passes.leaves()
        without_gradient = [leaf for leaf in leaves if leaf.grad is None]
        try:
            result = rescue.run()
        except CannotRetry as error:
            reason = str(error)
        except Exception as error:
            if not passes.record_if_oom(error):
                raise
            reason = "there is not even enough memory to split the batch"
        else:
            if passes.work.is_rescuing:
                self._report(passes, rescue)
            return result
        finally:
            if passes.failures:
                events.notify(Tracker.rescue_ended)
        for leaf in without_gradient:
            leaf.grad = None
        note = f"could not rescue {self._name_batch(passes.work)}: {reason}.{rescue.describe_attempts()}"
        if len(without_gradient) < len(leaves):
            note += " The gradients now hold a part of this batch: zero them before going on."
        raise _final_error(passes, reason, note)

    def _name_batch(self, work: BatchWork) -> str:
        if not work.trains:
            return "an evaluation batch"
        return f"batch {self._batches:,}" if work.step is None else f"step {work.step:,}"

    def _report(self, passes: PassRunner, rescue: BatchRescue) -> None:
        """Tells the recording and the user of a batch that was rescued."""
        events.notify(Tracker.rescued, rescue.as_record())
        trouble = "ran out of memory"
        if passes.first_error is None:
            self._batches_known_too_large += 1
            if self._batches_known_too_large.bit_count() != 1:  # it may be every batch, so say it ever more rarely
                return
            trouble = f"is as large as one that ran out of memory ({self._batches_known_too_large:,} so far)"
        say(f"{self._name_batch(passes.work)} {trouble}, with {rescue.describe()}")


def _final_error(passes: PassRunner, reason: str, note: str) -> BaseException:
    """Returns the step's first OOM with the note added. It prints the note where no traceback would show it."""
    error = passes.first_error
    if error is None:
        say(note)
        return torch.cuda.OutOfMemoryError(f"a batch of this size has run out of memory before, and {reason}")
    where = f"oomwise: memory first ran out here:\n{passes.first_traceback.rstrip()}"
    vars(error).setdefault("__notes__", []).append(where)
    add_note(error, note)
    return error


@contextlib.contextmanager
def _cut_from_upstream(batch: Any) -> Iterator[Any]:
    """Yields the batch detached from the graph that made it, which can take only one backward pass: that comes last."""
    cuts = {path: (one, one.detach().requires_grad_()) for path, one in tree.tensors(batch) if one.grad_fn is not None}
    yield tree.transform(batch, lambda path, leaf: cuts[path][1] if path in cuts else leaf) if cuts else batch
    if reached := [(upstream, cut.grad) for upstream, cut in cuts.values() if cut.grad is not None]:
        torch.autograd.backward([upstream for upstream, _ in reached], [gradient for _, gradient in reached])
