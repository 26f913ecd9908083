"""Carries the state of the GPUs' default random generators between processes, without starting a GPU in either.

Until CUDA or XPU starts it has no generators, and torch queues the calls that seed them. So the state travels as a list
of calls: those in that queue, or else one that sets every generator. The receiver runs them or queues them in turn.
"""

import contextlib
import functools
import pickle
import sys
from typing import Any

import cloudpickle

# The modules whose queued calls set a generator.
_SETTERS = (__name__, "torch.cuda.random", "torch.xpu.random")


def read() -> dict[str, bytes]:
    """Returns the state for each kind of device. It is pickled, since the receiver may not have imported torch."""
    state = {}
    for kind, backend in _backends().items():
        with contextlib.suppress(RuntimeError):  # after a device-side assertion, every call of CUDA's fails
            state[kind] = cloudpickle.dumps(_calls_that_restore(kind, backend))
    if mps := _mps():
        state["mps"] = pickle.dumps(mps.get_rng_state())
    return state


def restore(state: dict[str, bytes]) -> None:
    for kind, backend in _backends().items():
        if kind in state:
            from oomwise._torch import private_api

            private_api.replace_queued_calls(backend, _SETTERS, pickle.loads(state[kind]))
    if "mps" in state and (mps := _mps()):
        mps.set_rng_state(pickle.loads(state["mps"]))


def _mps() -> Any:
    """Returns `torch.mps` if there is such a GPU. Its one generator is there from the start."""
    torch = sys.modules.get("torch")
    return torch.mps if torch and torch.backends.mps.is_available() else None


def _backends() -> dict[str, Any]:
    if "torch" not in sys.modules:
        return {}
    from oomwise.probe.accelerators import built_backends

    return {kind: backend for kind, backend in built_backends().items() if hasattr(backend, "default_generators")}


def _calls_that_restore(kind: str, backend: Any) -> list[Any]:
    from oomwise._torch import private_api

    if not backend.is_initialized():
        return private_api.queued_calls(backend, _SETTERS)
    return [(functools.partial(_set_generators, kind, [one.get_state() for one in backend.default_generators]), {})]


def _set_generators(kind: str, states: list[Any]) -> None:
    # A trial that sets CUDA_VISIBLE_DEVICES sees another number of devices.
    for generator, state in zip(getattr(sys.modules["torch"], kind).default_generators, states, strict=False):
        generator.set_state(state)
