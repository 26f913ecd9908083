"""Answers each collective as if every peer had sent what this rank did, at a cost that their number does not change."""

from collections.abc import Callable
from typing import Any

import torch

from oomwise._torch import distributed_api, simulation_api
from oomwise.simulate.fit.allocations import AllocationLog
from oomwise.simulate.fit.values import Knowledge, UnknownValues, is_one_number
from oomwise.simulate.ops import Op, tensors_in

_ROLES = {"allgather": "parameters", "reduce_scatter": "gradients"}


def run(
    op: Op, args: Any, log: AllocationLog, values: UnknownValues, on_host: Callable[[torch.Tensor], torch.Tensor]
) -> Any:
    """Runs a `c10d` operator. `on_host` gives a CPU tensor over a tensor's memory."""
    name, group = op.name(), distributed_api.group_in(args)
    outputs, inputs = tensors_in(args[:1]), tensors_in(args[1:2])
    if "barrier" not in name and group.size() > 1 and any(log.allocation_of(one) for one in outputs):
        log.rehearsal.groups = sorted({*log.rehearsal.groups, group.group_name})
    if inputs:
        for number, output in enumerate(outputs):
            source = inputs[number * len(inputs) // len(outputs)]
            knowledge = max(values.knowledge_of(output), values.knowledge_of(source))
            if source.numel() and (knowledge < Knowledge.UNKNOWN or (is_one_number(output) and is_one_number(source))):
                repeated = on_host(source).flatten().repeat(-(-output.numel() // source.numel()))
                on_host(output).copy_(repeated[: output.numel()].view(output.shape))
            values.mark(output, knowledge)
        role = next((role for word, role in _ROLES.items() if word in name), None)
        # Sharding gathers flat buffers. What has more dimensions is the model's own, such as a batch's embeddings.
        if role and all(one.dim() == 1 and one.is_floating_point() for one in outputs):
            log.set_role([*outputs, *inputs], role)
            if role == "gradients":
                log.note_feature("sharding")
    elif "allreduce" in name:
        if log.moment.phase == "backward":
            log.set_role((one for one in outputs if one.dim() == 1), "gradients")
        for tensor in outputs if distributed_api.is_sum(args) else ():
            if values.knowledge_of(tensor) < Knowledge.UNKNOWN and tensor.dtype != torch.bool:
                on_host(tensor).mul_(group.size())
    elif "recv" in name:
        for tensor in outputs:
            values.mark(tensor, Knowledge.UNKNOWN)
    returned = [
        args[0] if "Tensor" in str(one.type) else distributed_api.finished_work(outputs)
        for one in simulation_api.schema_of(op).returns
    ]
    return tuple(returned) if len(returned) > 1 else next(iter(returned), None)
