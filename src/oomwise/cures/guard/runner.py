"""Runs the steps that the user has allowed to run again, for `Guard` and for each framework's protection."""

import contextlib
import functools
import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from oomwise._base.errors import OomwiseError, say
from oomwise._torch import tree
from oomwise.cures.gradient_backup import CLEARED, leaves_under
from oomwise.cures.guard import distributed
from oomwise.cures.guard.layouts import FailedShapes
from oomwise.cures.guard.passes import PassRunner, StepCache
from oomwise.cures.guard.promises import Promises
from oomwise.cures.guard.rescue import BatchRescue
from oomwise.cures.guard.work import BatchWork, CannotRetry, PassResult
from oomwise.cures.recovery import add_note
from oomwise.cures.spill.guarded_steps import GuardedSteps, guarding
from oomwise.cures.spill.spilling import Spilling
from oomwise.cures.spill.transfer import pinned_memory
from oomwise.probe import events
from oomwise.probe.models import modules_under
from oomwise.probe.tracker import Tracker

_Cuts = list[tuple[torch.Tensor, torch.Tensor]]  # a tensor of the batch, and the leaf that stands in for it


class StepRunner:
    """Rescues one model's batches, and keeps what it learns for later ones. `advice` ends the note on a last OOM."""

    def __init__(self, promises: Promises, advice: str = "") -> None:
        self._is_separable, self._advice = bool(promises.separable), advice
        self._cache, self._failed_shapes, self._steps = StepCache(), FailedShapes(), GuardedSteps(says_refusal=False)
        self._unsupported: weakref.WeakKeyDictionary[torch.nn.Module, str | None] = weakref.WeakKeyDictionary()
        self._batches = self._batches_known_too_large = 0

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
                        raise OomwiseError(f"{reason}: leave out repeatable= and separable=")
                    sync = distributed.DeferredSync(module)
                    stack.enter_context(sync.step(work.trains))
                    work.peer_checks = [*work.peer_checks, sync.check_peers] if work.trains else []
            stack.enter_context(guarding())
            stack.callback(Spilling().bring_state_back)
            batch, cuts = _cut_from_upstream(batch)
            first_pass = functools.partial(self._first_pass, roots[0], work, batch)
            return self._run_on_this_rank(PassRunner(self._cache, work, modules, batch, first_pass), batch, cuts)

    def _first_pass(self, model: torch.nn.Module, work: BatchWork, batch: Any) -> Any:
        """Spills in place, so that nothing runs twice where that is enough. It would hide the OOM from a split."""
        if self._is_separable:
            pinned_memory.step_ended()
            return contextlib.nullcontext()
        return self._steps.protecting(model, batch, self._name_batch(work), is_evaluation=not work.trains)

    def _run_on_this_rank(self, passes: PassRunner, batch: Any, cuts: _Cuts) -> PassResult:
        rescue = BatchRescue(passes, self._is_separable, self._failed_shapes, batch)
        reason = "there is not even enough memory to prepare another pass"
        try:
            result = rescue.run()
            if reached := [(upstream, cut.grad) for upstream, cut in cuts if cut.grad is not None]:
                reason = "the backward pass of the code that made the batch does not fit"
                passes.backup.add(leaves_under(*(upstream for upstream, _ in reached)))
                torch.autograd.backward([upstream for upstream, _ in reached], [gradient for _, gradient in reached])
        except CannotRetry as error:
            reason = str(error)
        except Exception as error:
            if not passes.record_if_oom(error):
                raise
        else:
            if passes.work.is_rescuing:
                self._report(passes, rescue)
            return result
        finally:
            if passes.failures:
                events.notify(Tracker.rescue_ended)
        self._failed_shapes.forget()  # the cause may not have been its shape
        note = f"could not rescue {self._name_batch(passes.work)}: {reason}.{rescue.describe_attempts()}"
        note += "" if passes.backup.restore() else f" {CLEARED}"
        raise _final_error(passes, reason, note + self._advice)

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


def _cut_from_upstream(batch: Any) -> tuple[Any, _Cuts]:
    """Detaches the batch from the graph that made it, which can take only one backward pass: that comes last."""
    cuts = {path: (one, one.detach().requires_grad_()) for path, one in tree.tensors(batch) if one.grad_fn is not None}
    own = tree.transform(batch, lambda path, leaf: cuts[path][1] if path in cuts else leaf) if cuts else batch
    return own, list(cuts.values())
