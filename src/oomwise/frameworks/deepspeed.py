"""DeepSpeed: finds what ZeRO offloads to the host, in buffers that no model or `torch.optim` optimizer leads to."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from oomwise._base.patching import patch
from oomwise.evidence.records import OFFLOADED
from oomwise.probe import checkpoints
from oomwise.probe.attributes import attributes
from oomwise.probe.events import notify
from oomwise.probe.hooks import around
from oomwise.probe.tensors import find_tensors, read
from oomwise.probe.tracker import Tracker

# The private attributes of ZeRO's optimizers. Stages 1 and 2 have the first names of each role, and stage 3 the rest.
_BUFFERS = {
    "parameters": (
        "single_partition_of_fp32_groups",
        "param_buffer_of_bit16_for_cpu_offload_groups",
        "fp32_partitioned_groups_flat",
        "param_groups_fp16_flat_cpu_memory",
    ),
    "gradients": ("accumulated_grads_in_cpu", "temp_grad_buffer_for_cpu_offload", "grad_partitions_flat_buffer"),
}
_MOST_VALUES = 40_000


def watch(engine: ModuleType) -> None:
    checkpoints.loaders[engine.__name__] = "deepspeed"
    patch(engine.DeepSpeedEngine, "__init__", around(after=_engine_made))


def _engine_made(_: object, engine: object, *__: object) -> None:
    zero = attributes(engine).get("optimizer")
    members = attributes(zero)
    if members.get("cpu_offload") or members.get("offload_optimizer") or members.get("offload_param"):
        notify(Tracker.offloading_started, zero, _offloaded_tensors)


def _offloaded_tensors(zero: object) -> Iterator[tuple[str, Any]]:
    members = attributes(zero)
    by_role = {role: [members.get(name) for name in names] for role, names in _BUFFERS.items()}
    by_role["optimizer state"] = list(dict.values(attributes(members.get("optimizer")).get("state", {})))
    for role, values in by_role.items():
        for _, tensor in find_tensors([("", value) for value in values], _MOST_VALUES):
            if read(tensor, "is_cpu"):
                yield OFFLOADED + role, tensor
                if read(tensor, "is_leaf") and (gradient := read(tensor, "grad")) is not None:
                    yield OFFLOADED + "gradients", gradient
