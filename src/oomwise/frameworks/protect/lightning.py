"""Protects Lightning's automatic optimization and its evaluation. Its hooks run once for each batch, in their order."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from oomwise._base.patching import Function, patch, shadowed
from oomwise.cures.guard import refusals
from oomwise.cures.guard.protector import Protector
from oomwise.cures.guard.work import BatchWork, PassKind, PassResult, Undo, Unrepeatable
from oomwise.frameworks.protect import deferred, marks
from oomwise.frameworks.protect.tallies import Tallies
from oomwise.probe.models import modules_under

_STRATEGIES = {
    "FSDPStrategy": "FSDP",
    "DeepSpeedStrategy": "DeepSpeed",
    "ModelParallelStrategy": "FSDP or tensor parallelism",
    "XLAStrategy": "XLA",
}
_EVALUATION_STEPS = ("validation_step", "test_step", "predict_step")
_METRIC_ATTRIBUTES = ("_update_count", "_computed", "_forward_cache")


def install(trainer_class: type) -> None:
    patch(trainer_class, "_run_stage", _wrap_run_stage)


def refusal(trainer: Any) -> str | None:
    names = (_STRATEGIES[kind.__name__] for kind in type(trainer.strategy).__mro__ if kind.__name__ in _STRATEGIES)
    return next(map(refusals.describe_refusal, names), None)


def _wrap_run_stage(original: Function) -> Function:
    def run_stage(trainer: Any) -> Any:
        mark = marks.mark_of(trainer)
        with marks.in_force(mark), contextlib.ExitStack() as stack:
            if mark and (reason := refusal(trainer) or mark.training.refusal(trainer.strategy.model)):
                mark.say_once(f"{reason}; training goes on without protection")
            elif mark:
                if trainer.training and not trainer.lightning_module.automatic_optimization:
                    mark.say_once("steps under manual optimization are not protected: use oomwise.Guard in them")
                loop, strategy = trainer.fit_loop.epoch_loop.automatic_optimization, trainer.strategy
                make_closure = functools.partial(_make_closure, mark, loop, loop._make_closure)
                stack.enter_context(shadowed(loop, "_make_closure", make_closure))
                for name in _EVALUATION_STEPS:
                    evaluate = functools.partial(_evaluate, mark, trainer, name, getattr(strategy, name))
                    stack.enter_context(shadowed(strategy, name, evaluate))
            return original(trainer)

    return run_stage


def _make_closure(mark: marks.Mark, loop: Any, original: Function, kwargs: Any, optimizer: Any, batch_idx: int) -> Any:
    closure = original(kwargs, optimizer, batch_idx)
    if "batch" not in kwargs or closure._backward_fn is None:
        mark.say_once("a training_step that takes `dataloader_iter` is not protected: its batch cannot be run again")
        return closure

    def step() -> Any:
        work = _Training(loop, kwargs, optimizer, batch_idx, zeroes=closure._zero_grad_fn is not None)
        loss, extra = work.run(mark.training, kwargs["batch"])
        work.end(loss)
        return loop.output_result_cls(loss, extra=extra)

    return type(closure)(step_fn=step)


def _evaluate(mark: marks.Mark, trainer: Any, name: str, original: Function, batch: Any, *args: Any) -> Any:
    if isinstance(batch, Iterator):
        return original(batch, *args)
    return _Evaluation(trainer, name, lambda part: original(part, *args)).run(mark.evaluation, batch)[1]


class _LightningWork(BatchWork):
    def __init__(self, trainer: Any, hook: str) -> None:
        self._trainer, self._module, self._hook = trainer, trainer.lightning_module, hook
        self._metrics: list[Any] = [one for one in modules_under(self._module) if "_defaults" in vars(one)]
        self._tallies = Tallies(self._module)
        self._logging = deferred.Logging(self._module, ["log"])
        self.identity, self.step = hook, trainer.global_step + 1

    def _call(self, part: Any) -> PassResult:
        raise NotImplementedError

    def run(self, protector: Protector, batch: Any) -> PassResult:
        loss, outputs = protector.run([self._trainer.strategy.model], self, batch)
        if self.rules is not None:
            self._tallies.merge_parts(outputs["tallies"], self._rules_of_tallies())
            for index, value in outputs["metrics"].items():
                self._metrics[index]._forward_cache = value
        with shadowed(self._module, "_current_fx_name", self._hook):
            self._logging.catch_up(outputs["logged"])
        return PassResult(loss, outputs["returned"])

    def _rules_of_tallies(self) -> dict[Any, str]:
        return {path[-1]: rule for path, rule in (self.rules or {}).items() if path[1:3] == ("tallies", "added")}

    def forward(self, part: Any, role: PassKind) -> PassResult:
        self._tallies.rewind(self._rules_of_tallies())
        caches, before = [metric._forward_cache for metric in self._metrics], self._tallies.look()
        # Lightning does not put the hook's name back after an error.
        with shadowed(self._module, "_current_fx_name", self._hook), self._logging.one_pass(role) as calls:
            try:
                loss, returned = self._call(part)
            finally:
                tallies = self._tallies.note_pass(before)
        # A metric's value for one batch is logged only in training.
        fresh = {
            index: metric._forward_cache
            for index, metric in enumerate(self._metrics)
            if self.trains and metric._forward_cache is not caches[index]
        }
        return PassResult(loss, {"returned": returned, "logged": calls, "metrics": fresh, "tallies": tallies})

    def save_state(self) -> Undo:
        """A metric of torchmetrics adds up over the parts by itself, and needs only to forget discarded passes."""
        states = [(vars(metric), name) for metric in self._metrics for name in (*metric._defaults, *_METRIC_ATTRIBUTES)]
        undos = [_save_entry(attributes, name) for attributes, name in states if name in attributes]
        undos.append(self._tallies.save_state())

        def undo() -> None:
            for one in undos:
                one()

        return undo


def _save_entry(attributes: dict[str, Any], name: str) -> Undo:
    value = attributes[name]
    content = (
        value.detach().clone() if isinstance(value, torch.Tensor) else list(value) if type(value) is list else None
    )

    def undo() -> None:
        attributes[name] = value
        if isinstance(content, torch.Tensor):
            value.data.copy_(content)
        elif content is not None:
            value[:] = content

    return undo


class _Training(_LightningWork):
    """`on_before_zero_grad` may update a teacher, so in a rescue it waits until every forward pass is over."""

    def __init__(self, loop: Any, kwargs: Any, optimizer: Any, batch_index: int, zeroes: bool) -> None:
        super().__init__(loop.trainer, "training_step")
        self._loop, self._kwargs, self._optimizer, self._batch_index = loop, kwargs, optimizer, batch_index
        self._precision = loop.trainer.strategy.precision_plugin
        self._zeroes, self._has_announced, self._has_begun_backward = zeroes, False, False

    def _call(self, part: Any) -> PassResult:
        hook = type(self._module).on_before_zero_grad
        if self._has_announced and "lightning" not in hook.__module__.partition(".")[0]:
            raise Unrepeatable("on_before_zero_grad has run, and may have changed what the forward pass computes")
        result = self._loop._training_step({**self._kwargs, "batch": part})
        return PassResult(result.closure_loss, result.extra)

    def _announce_zeroing(self) -> None:
        if self._zeroes and not self._has_announced:
            self._has_announced = True
            self._loop._on_before_zero_grad(self._optimizer)

    def _zero(self) -> None:
        if self._zeroes:
            self._loop._optimizer_zero_grad(self._batch_index, self._optimizer)

    def backward(self, loss: torch.Tensor, is_real: bool) -> None:
        if is_real and not self._has_begun_backward:
            self._has_begun_backward = True
            if not self.is_rescuing:
                self._announce_zeroing()
            self._zero()
            loss = self._precision.pre_backward(loss, self._module)
        elif scaler := getattr(self._precision, "scaler", None):
            loss = scaler.scale(loss)
        self._precision.backward(loss, self._module, self._optimizer)

    def end(self, loss: torch.Tensor | None) -> None:
        self._announce_zeroing()
        if loss is None:
            self._zero()
        else:
            self._trainer.strategy.post_backward(self._precision.post_backward(loss, self._module))


class _Evaluation(_LightningWork):
    trains = False

    def __init__(self, trainer: Any, hook: str, step: Callable[[Any], Any]) -> None:
        super().__init__(trainer, hook)
        self._step = step

    def _call(self, part: Any) -> PassResult:
        return PassResult(None, self._step(part))
