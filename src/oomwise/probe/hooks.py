"""Wraps the few functions of torch that mark a phase.

Module hooks would not do: one on the model is pickled with it and turns off the Transformer's fast path, and a
global one makes `torch.compile` warn. Each wrapper steps aside while Dynamo traces it, and takes its own frame out of
any traceback that passes through.
"""

import functools
import importlib
import multiprocessing.process
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from oomwise._base.devices import SIMULATED
from oomwise._base.fault_barrier import FaultBarrier
from oomwise._base.patching import Function, Wrap, patch
from oomwise._torch import private_api
from oomwise.probe import accelerators
from oomwise.probe.events import child_failed, notify, state
from oomwise.probe.tracker import Forward, Tracker

_TRACE_ENTRIES = 200_000

F = TypeVar("F", bound=Function)

_is_tracing = torch.compiler.is_dynamo_compiling


def _hidden(function: F) -> F:
    private_api.hide_from_dynamo(function.__code__)
    return function


@_hidden
def _drop_our_frame(error: BaseException) -> None:
    if error.__traceback__ is not None:
        BaseException.with_traceback(error, error.__traceback__.tb_next)  # a frozen dataclass refuses assignment


@_hidden
def _passing_through(error: BaseException) -> None:
    _drop_our_frame(error)
    notify(Tracker.error_raised, error)


def _watch_forward(original: Function) -> Function:
    @_hidden
    def wrapper(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_tracing():
            return original(module, *args, **kwargs)
        role = not (state.in_forward or state.in_backward) and notify(Tracker.forward_started, module, args, kwargs)
        try:
            if not role:
                return original(module, *args, **kwargs)
            state.in_forward = True
            output = original(module, *args, **kwargs)
        except BaseException as error:
            _passing_through(error)
            raise
        finally:
            if role:
                state.in_forward = False
        if role == Forward.EVALUATION:
            notify(Tracker.evaluation_pass_ended, output)
        return output

    return wrapper


def _watch_backward(original: Function) -> Function:
    @_hidden
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _is_tracing():
            return original(*args, **kwargs)
        is_outermost = not state.in_backward
        try:
            if not is_outermost:
                return original(*args, **kwargs)
            state.in_backward = True
            notify(Tracker.backward_started, args[:1] or kwargs.get("tensors"))
            result = original(*args, **kwargs)
        except BaseException as error:
            _passing_through(error)
            raise
        finally:
            if is_outermost:
                state.in_backward = False
        notify(Tracker.backward_ended)
        return result

    return wrapper


def _watch_child(original: Function) -> Function:
    """An error that ends a child of multiprocessing never reaches `sys.last_value`."""

    def wrapper(process: object) -> None:
        try:
            original(process)
        except BaseException as error:
            _drop_our_frame(error)
            child_failed(error)
            raise

    return wrapper


def around(before: Callable[..., object] | None = None, after: Callable[..., object] | None = None) -> Wrap:
    """`before` gets the positional arguments. `after` gets the result and those, unless `before` answered 0."""

    def wrap(original: Function) -> Function:
        @_hidden
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if _is_tracing():
                return original(*args, **kwargs)
            is_followed = before is None or before(*args) != 0
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                _passing_through(error)
                raise
            if after is not None and is_followed:
                after(result, *args)
            return result

        return wrapper

    for callback in filter(None, (before, after)):
        _hidden(callback)
    return wrap


watch_load = around(
    lambda source=None, *_: notify(Tracker.load_started, source), lambda result, *_: notify(Tracker.load_ended, result)
)
watch_save = around(
    lambda _=None, target=None, *__: notify(Tracker.save_started, target), lambda *_: notify(Tracker.save_ended)
)


@_hidden
def _optimizer_started(optimizer: object, *_: object) -> None:
    if not _is_tracing():
        notify(Tracker.optimizer_started, optimizer)


@_hidden
def _optimizer_ended(optimizer: object, *_: object) -> None:
    if not _is_tracing():
        notify(Tracker.optimizer_ended, optimizer)


@_hidden
def _device_exhausted(index: int, requested_bytes: int, allowed_bytes: int, free_bytes: int) -> None:
    notify(Tracker.device_exhausted, f"cuda:{index}", requested_bytes, allowed_bytes, free_bytes)


def _observe_cuda() -> None:
    with FaultBarrier("watching for CUDA OOMs"):
        private_api.attach_cuda_oom_observer(_device_exhausted)


@functools.cache
def install() -> None:
    """The wrappers stay for good: others may have wrapped them in turn, and with no probe they only pass calls on."""
    optimizers = importlib.import_module("torch.optim.optimizer")
    optimizers.register_optimizer_step_pre_hook(_optimizer_started)
    optimizers.register_optimizer_step_post_hook(_optimizer_ended)
    patch(torch.optim.Optimizer, "__init__", around(after=lambda _, self, *__: notify(Tracker.optimizer_made, self)))
    patch(
        torch.optim.Optimizer,
        "load_state_dict",
        around(after=lambda _, self, *__: notify(Tracker.optimizer_resumed, self)),
    )
    patch(torch.nn.Module, "__call__", _watch_forward)
    patch(torch.autograd, "backward", _watch_backward)
    patch(multiprocessing.process.BaseProcess, "run", _watch_child)
    patch(torch.serialization, "load", watch_load, torch)
    patch(torch.serialization, "save", watch_save, torch)
    patch(
        torch.utils.data.DataLoader,
        "__iter__",
        around(after=lambda iterator, self, *_: notify(Tracker.workers_started, self, iterator)),
    )
    if "cuda" in accelerators.built_backends():
        private_api.when_started(torch.cuda, _observe_cuda)


def start_allocation_history() -> None:
    for kind, backend in accelerators.built_backends().items():
        if kind == SIMULATED:  # it always keeps one
            continue

        def start(backend: Any = backend) -> None:
            with FaultBarrier("tracing allocations"):
                private_api.record_allocation_history(backend, _TRACE_ENTRIES)

        private_api.when_started(backend, start)
