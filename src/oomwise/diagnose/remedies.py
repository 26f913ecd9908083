"""Ways to make a full device's work smaller: only those that reach what fills it, and are not in use already."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from oomwise._base.sizes import format_size
from oomwise.diagnose.allocation import SMALLER_STEP

_SMALLEST_SHARE = 0.1
_ROLES_WITH_REMEDIES = ("activations", "optimizer state")
_FRUGAL_OPTIMIZER = re.compile(r"8bit|4bit|Adafactor|SGD", re.IGNORECASE)


class Setup(NamedTuple):
    batch_size: int | None
    is_checkpointed: bool
    is_low_precision: bool
    optimizer: str | None


def remedies(roles: Mapping[str, int], setup: Setup) -> str:
    """The largest role first."""
    least_bytes = _SMALLEST_SHARE * sum(roles.values())
    largest_first = sorted(roles.items(), key=lambda entry: -entry[1])
    lines = [line for role, size in largest_first if size >= least_bytes for line in _for_role(role, size, setup)]
    if not lines and not any(roles.get(role, 0) > least_bytes for role in _ROLES_WITH_REMEDIES):
        return SMALLER_STEP
    return "\n".join(lines) or "# The usual savings are all in use: shorten the inputs, or use a larger device."


def _for_role(role: str, size_bytes: int, setup: Setup) -> Iterator[str]:
    size = format_size(size_bytes)
    if role == "activations":
        if setup.batch_size != 1:
            batch = f"the batch of {setup.batch_size:,}" if setup.batch_size else "the batch"
            yield f"# Activations take {size}. Halve {batch}, and accumulate gradients over two."
            yield "# `oomwise run --protect`, or oomwise.Guard in a plain loop, does that when it must."
        if not setup.is_checkpointed:
            yield "model.gradient_checkpointing_enable()  # recompute them; or use torch.utils.checkpoint"
        if not setup.is_low_precision:
            yield 'with torch.autocast("cuda", torch.bfloat16): ...  # about halves them, and changes the numbers'
    elif role == "optimizer state" and not _FRUGAL_OPTIMIZER.search(setup.optimizer or ""):
        yield f"# Optimizer state takes {size}. In 8 bits it is a quarter, which changes the numbers:"
        yield "optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())"
    elif role == "gradients":
        yield f"# Gradients take {size}. Train fewer weights: freeze layers, or use LoRA."
    elif role == "parameters":
        smaller = "in 4 bits under LoRA" if setup.is_low_precision else "in bfloat16"
        yield f"# Weights take {size}. Keep them {smaller}, or shard them over several devices."
