"""Protects `transformers.Trainer`, on which TRL's and sentence-transformers' trainers are built.

The base class's own `training_step` runs for each pass, with its call to `backward` held back, so the loss is scaled
as that version of transformers scales it. What a subclass does around that method happens once.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from oomwise._base.patching import Function, patch, shadowed
from oomwise._torch import tree
from oomwise.cures.guard import modes, refusals
from oomwise.cures.guard.protector import Protector
from oomwise.cures.guard.work import BatchWork, PassKind, PassResult, Undo
from oomwise.frameworks.protect import deferred, marks, resuming, trials, trl

_LOGGING_METHODS = ("log", "track_loss_components")


def install(trainer_class: type) -> None:
    patch(trainer_class, "train", functools.partial(_wrap_train, trainer_class))
    patch(trainer_class, "training_step", _wrap_training_step)
    patch(trainer_class, "evaluation_loop", _wrap_evaluation_loop)
    resuming.install(trainer_class, refusal)
    trials.install_for_trainer(trainer_class)


def refusal(trainer: Any) -> str | None:
    accelerator = trainer.accelerator
    parallelism = getattr(accelerator, "parallelism_config", None)
    in_use = {
        "FSDP": trainer.is_fsdp_enabled or getattr(trainer, "is_fsdp_xla_enabled", False),
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "model parallelism": getattr(parallelism, "non_data_parallel_size", 1) > 1,
        "XLA": trainer.args.device.type == "xla",
    }
    if name := next((name for name, is_on in in_use.items() if is_on), None):
        return refusals.describe_refusal(name)
    if getattr(accelerator, "has_lomo_optimizer", False):
        return "a step under LOMO cannot be protected, since it changes the weights during the backward pass"
    return None


def _usable_mark(trainer: Any, model: torch.nn.Module) -> marks.Mark | None:
    mark = marks.mark_of(trainer)
    if mark is None or not (reason := refusal(trainer) or mark.training.refusal(model)):
        return mark
    mark.say_once(f"{reason}; training goes on without protection")
    return None


def _wrap_train(base: type, original: Function) -> Function:
    def train(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if mark := marks.mark_of(trainer):
            kinds = type(trainer).__mro__
            for kind in filter(_replaces_training_step, kinds[: kinds.index(base)]):
                mark.say_once(
                    f"{kind.__name__}.training_step does not call Trainer's, so its steps are not protected: "
                    "use oomwise.Guard in it"
                )
        with marks.in_force(mark):
            return original(trainer, *args, **kwargs)

    return train


def _replaces_training_step(kind: type) -> bool:
    code = getattr(inspect.unwrap(vars(kind).get("training_step", object)), "__code__", None)
    return code is not None and "training_step" not in code.co_names


def _wrap_training_step(original: Function) -> Function:
    def training_step(trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        mark = _usable_mark(trainer, model)
        if mark is None:
            return original(trainer, model, inputs, *args, **kwargs)
        if not model.training:
            model.train()
        work = _Training(trainer, lambda part: original(trainer, model, part, *args, **kwargs))
        return work.run(mark.training, model, trainer._prepare_inputs(inputs))

    return training_step


def _wrap_evaluation_loop(original: Function) -> Function:
    def evaluation_loop(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if marks.mark_of(trainer) is None:
            return original(trainer, *args, **kwargs)
        with shadowed(trainer, "prediction_step", functools.partial(_predict, trainer, trainer.prediction_step)):
            return original(trainer, *args, **kwargs)

    return evaluation_loop


def _predict(trainer: Any, original: Function, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    mark = _usable_mark(trainer, model)
    if mark is None or (trl.why_not_split(trainer) and not hasattr(inputs, "keys")):  # its preparation generates
        return original(model, inputs, *args, **kwargs)
    inputs = trainer._prepare_inputs(inputs)
    work = _Evaluation(trainer, lambda part: original(model, part, *args, **kwargs))
    with _counting_items_once(trainer, tree.in_new_containers(inputs)):
        return work.run(mark.evaluation, model, inputs)


@contextlib.contextmanager
def _counting_items_once(trainer: Any, batch: Any) -> Iterator[None]:
    """The count is the whole batch's, and is gathered from all ranks."""
    original = getattr(trainer, "_get_num_items_in_batch", None)
    counts: list[object] = []

    def count(_: object, device: object) -> object:
        if not counts and original is not None:
            with modes.with_the_other_ranks():
                counts.append(original([batch], device))
        return counts[0]

    with shadowed(trainer, "_get_num_items_in_batch", count):
        yield


class _TrainerWork(BatchWork):
    def __init__(self, trainer: Any, call: Callable[[Any], Any]) -> None:
        self._trainer, self._call = trainer, call
        self._metrics = trl.Metrics(trainer, self) if trl.trainer_names(trainer) else None
        self.identity, self.step = self.trains, trainer.state.global_step + 1
        self._logging = deferred.Logging(trainer, _LOGGING_METHODS)
        self.why_not_split = trl.why_not_split(trainer)

    def run(self, protector: Protector, model: torch.nn.Module, inputs: Any) -> Any:
        # A loss of sentence-transformers may have weights of its own.
        losses = tree.leaves(getattr(self._trainer, "loss", None))
        roots = [model, *(loss for _, loss in losses if isinstance(loss, torch.nn.Module))]
        with shadowed(self._trainer, "_prepare_inputs", lambda prepared: prepared):  # some trainers count its calls
            outcome = protector.run(roots, self, inputs)
        result, calls = outcome.outputs
        self._logging.catch_up(calls)
        return self._result(outcome.loss, result)

    def _result(self, loss: torch.Tensor | None, result: Any) -> Any:
        return result

    def _call_once(self, part: Any, role: PassKind) -> tuple[Any, deferred.Calls]:
        metrics = (
            self._metrics.one_pass(role in (PassKind.WHOLE, PassKind.LAST_PART))
            if self._metrics
            else contextlib.nullcontext()
        )
        with metrics, self._logging.one_pass(role) as calls:
            return self._call(part), calls

    def save_state(self) -> Undo:
        return self._metrics.save_state() if self._metrics else super().save_state()


class _Training(_TrainerWork):
    def forward(self, part: Any, role: PassKind) -> PassResult:
        accelerator, losses = self._trainer.accelerator, list[torch.Tensor]()
        compute_loss, backward = self._trainer.compute_loss, accelerator.backward

        def compute_loss_freely(*args: Any, **kwargs: Any) -> Any:
            with shadowed(accelerator, "backward", backward):  # it may have backward passes of its own
                return compute_loss(*args, **kwargs)

        with (
            shadowed(accelerator, "backward", losses.append),
            shadowed(self._trainer, "compute_loss", compute_loss_freely),
        ):
            outputs = self._call_once(part, role)
        return PassResult(losses.pop(), outputs)

    def backward(self, loss: torch.Tensor, is_real: bool) -> None:
        self._trainer.accelerator.backward(loss)


class _Evaluation(_TrainerWork):
    trains = False

    def forward(self, part: Any, role: PassKind) -> PassResult:
        (loss, *predictions), calls = self._call_once(part, role)
        return PassResult(loss, (predictions, calls))

    def _result(self, loss: torch.Tensor | None, result: Any) -> Any:
        return loss, *result
