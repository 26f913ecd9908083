"""Saves and restores the global random state of Python, NumPy and torch, without importing the last two."""

import ctypes
import importlib
import pickle
import random
import sys
from collections.abc import Iterable
from typing import Any


def read(devices: Iterable[Any] = ()) -> dict[str, Any]:
    """Returns the state of each library that is imported, and that of these torch devices.

    Without devices it holds no tensor, so a process that has not imported torch can unpickle it.
    """
    state: dict[str, Any] = {"random": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        state["numpy.random"] = numpy_random.get_state()
    if torch := sys.modules.get("torch"):
        cpu_state = torch.get_rng_state()
        accelerators = [device for device in devices if device.type != "cpu" and hasattr(torch, device.type)]
        state["torch"] = (
            torch.initial_seed(),
            ctypes.string_at(cpu_state.data_ptr(), len(cpu_state)),  # `tolist` is too slow for every step
            {device: getattr(torch, device.type).get_rng_state(device) for device in accelerators},
        )
    return state


def is_unchanged(state: dict[str, Any] | None, devices: Iterable[Any] = ()) -> bool:
    def plain(one: dict[str, Any]) -> bytes:
        seed, cpu_state, device_states = one["torch"]
        return pickle.dumps(one | {"torch": (seed, cpu_state, [tensor.tolist() for tensor in device_states.values()])})

    return state is not None and plain(state) == plain(read(devices))


def restore(state: dict[str, Any], is_new_process: bool = False) -> None:
    """Sets the state of each library that is imported. A new process also imports the others, and seeds its devices."""
    random.setstate(state["random"])
    for name in state.keys() - {"random"}:
        module = importlib.import_module(name) if is_new_process else sys.modules.get(name)
        if module and name == "torch":
            seed, cpu_state, device_states = state[name]
            if is_new_process:
                module.manual_seed(seed)
            module.set_rng_state(module.frombuffer(bytearray(cpu_state), dtype=module.uint8))
            for device, device_state in device_states.items():
                backend = getattr(module, device.type)
                if generators := getattr(backend, "default_generators", ()):
                    set_state(generators[device.index or 0], device_state)
                else:
                    backend.set_rng_state(device_state, device)
        elif module:
            module.set_state(state[name])


def set_state(generator: Any, state: Any) -> None:
    """Sets a torch generator. CUDA's own `set_state` would also make cuDNN's RNNs draw a new seed for their dropout."""
    if generator.get_state().equal(state):
        return
    if generator.device.type == "cuda" and hasattr(generator, "graphsafe_set_state"):  # since 2.4
        generator.graphsafe_set_state(generator.clone_state().set_state(state))
    else:
        generator.set_state(state)
