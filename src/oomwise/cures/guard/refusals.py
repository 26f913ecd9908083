"""Set-ups in which one rank cannot repeat a pass alone."""

from collections.abc import Iterable

import torch
from torch.nn.parallel import DistributedDataParallel

from oomwise._torch import private_api

_ENGINES = {
    "FullyShardedDataParallel": "FSDP",
    "FSDPModule": "FSDP",
    "XlaFullyShardedDataParallel": "FSDP",
    "DeepSpeedEngine": "DeepSpeed",
}


def name_sharding(module: torch.nn.Module) -> str | None:
    for kind in type(module).__mro__:
        if kind.__name__ in _ENGINES:
            return _ENGINES[kind.__name__]
    for parameter in private_api.own_parameters(module):
        if hasattr(parameter, "ds_id"):
            return "DeepSpeed"
        if type(parameter).__name__ == "DTensor":
            return "tensor parallelism"
    return None


def find_unsupported(modules: Iterable[torch.nn.Module]) -> str | None:
    for module in modules:
        if name := name_sharding(module):
            return name
        if isinstance(module, DistributedDataParallel) and (feature := private_api.ddp_extension(module)):
            return f"DDP with {feature}"
    return None


def describe_refusal(name: str) -> str:
    return f"a step under {name} cannot be protected, since one rank cannot repeat a pass alone there"
