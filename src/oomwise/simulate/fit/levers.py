"""Makes a plan's changes in a job whose framework has no setting for them, and says how the user would."""

import functools
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from oomwise._base.patching import Function, Patches
from oomwise.evidence.rehearsal import Changes, Rehearsal
from oomwise.probe import models
from oomwise.probe.attributes import attributes, frame_variables
from oomwise.probe.holders.roots import running_frames
from oomwise.probe.user_frames import user_frame

_SMALLEST_SHARE_IN_BLOCKS = 0.25


class LoopLevers:
    def __init__(self, changes: Changes, rehearsal: Rehearsal) -> None:
        self._changes, self._rehearsal = changes, rehearsal

    def install(self, patches: Patches) -> None:
        if self._changes.accumulation and self._changes.accumulation > 1:
            patches.wrap(torch.optim.Optimizer, "zero_grad", self._keep_gradients)
            patches.wrap(torch.nn.Module, "zero_grad", self._keep_gradients)

    def _keep_gradients(self, original: Function, owner: object, *args: Any, **kwargs: Any) -> Any:
        """While gradients accumulate, they are there during the forward pass too."""
        return original(owner, *args, **kwargs) if self._rehearsal.framework else original(owner, set_to_none=False)

    def loader_trained(self) -> None:
        text = "Give the DataLoaders batch_size={batch_size}, and accumulate gradients over {accumulation} batches"
        self._rehearsal.levers.setdefault("batch_size", text)

    def optimizer_started(self, optimizer: torch.optim.Optimizer) -> None:
        """By default a step works on all weights at once, with a temporary as large as they are."""
        defaults = optimizer.defaults
        is_batched = defaults.get("foreach", False) is not False and not defaults.get("fused")
        if is_batched and self._rehearsal.framework != "transformers":
            self._rehearsal.levers.setdefault("lean_step", f"Give {type(optimizer).__name__} foreach=False")
            for group in optimizer.param_groups if self._changes.lean_step else ():
                group["foreach"] = False

    def model_started(self, model: torch.nn.Module) -> None:
        is_training = torch.is_grad_enabled() and any(one.requires_grad for one in model.parameters())
        if self._rehearsal.framework == "transformers" or not is_training or models.is_checkpointed(model):
            return
        part: Any = next(filter(models.has_checkpointing_switch, model.modules()), None)
        if part is not None:
            code = f'{_users_expression(part)}.gradient_checkpointing_enable({{"use_reentrant": False}})'
            if self._changes.checkpointing:
                part.gradient_checkpointing_enable({"use_reentrant": False})
        elif (blocks := _repeated_blocks(model)) is not None:
            # Pasted into a function, `import torch.utils` would make `torch` a local name there.
            imports = "from functools import partial; from torch.utils.checkpoint import checkpoint as recompute"
            wrapped = "partial(recompute, block.forward, use_reentrant=False)"
            code = f"{imports}\nfor block in {_users_expression(blocks)}: block.forward = {wrapped}"
            for block in blocks if self._changes.checkpointing else ():
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        else:
            return
        text = f"Recompute activations. Run this once, before training:\n{code}"
        self._rehearsal.levers.setdefault("checkpointing", text)


def _users_expression(target: torch.nn.Module) -> str:
    """Returns the shortest expression for a module, in the outermost of the user's functions that can reach it."""
    for frame in running_frames():
        variables = frame.f_globals | frame_variables(frame) if user_frame([frame]) else {}
        members = {f"self.{name}": value for name, value in attributes(variables.get("self")).items()}
        found = [
            name + "".join(f"[{step}]" if step.isdigit() else f".{step}" for step in path.split(".") if step)
            for name, value in (variables | members).items()
            if issubclass(type(value), torch.nn.Module)
            for path, module in value.named_modules()
            if module is target
        ]
        if found:
            return min(found, key=len)
    return f"<your {type(target).__name__}>"


def _repeated_blocks(model: torch.nn.Module) -> Any:
    """Returns the list of like blocks that has the most weights, or None."""

    def weight_count(module: torch.nn.Module) -> int:
        return sum(one.numel() for one in module.parameters())

    lists = [
        one
        for one in model.modules()
        if isinstance(one, (torch.nn.ModuleList, torch.nn.Sequential))
        and len(one) > 1
        and len({type(block) for block in one}) == 1
        and any(True for _ in one[0].children())
    ]
    largest = max(lists, key=weight_count, default=None)
    return largest if largest and weight_count(largest) >= _SMALLEST_SHARE_IN_BLOCKS * weight_count(model) else None
