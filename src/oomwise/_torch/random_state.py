"""The global random state goes to each trial and comes back, so that trials draw what they would in one process."""

import importlib
import random
import sys
from typing import Any


def read() -> dict[str, Any]:
    state: dict[str, Any] = {"random": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        state["numpy.random"] = numpy_random.get_state()
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.initial_seed(), bytes(torch.get_rng_state().tolist())
    return state


def restore(state: dict[str, Any], is_new_process: bool) -> None:
    random.setstate(state["random"])
    for name in state.keys() - {"random"}:
        module = importlib.import_module(name) if is_new_process else sys.modules.get(name)
        if module and name == "torch":
            if is_new_process:
                module.manual_seed(state[name][0])  # for the devices
            module.set_rng_state(module.frombuffer(bytearray(state[name][1]), dtype=module.uint8))
        elif module:
            module.set_state(state[name])
