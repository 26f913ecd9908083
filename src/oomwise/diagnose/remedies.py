"""The remedies that several causes share."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from oomwise._base.devices import HOST
from oomwise._base.sizes import format_size
from oomwise.diagnose.edits import edit_holder, edit_stored_value
from oomwise.diagnose.fixes import Advice, Edit, Fix, Flag, SetEnv, Setting
from oomwise.diagnose.policy import SMALLEST_SHARE
from oomwise.diagnose.recording.holder_paths import expression_of

if TYPE_CHECKING:
    from oomwise.diagnose.recording.growth import Growth
    from oomwise.evidence.records import Holder

ALLOCATOR_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
LOWER_MMAP_THRESHOLD = "import ctypes; ctypes.CDLL(None).mallopt(-3, 65536)  # M_MMAP_THRESHOLD"
SPLIT_BATCH = Flag(
    "Split a batch that does not fit, with the same gradients (in a plain loop, use oomwise.Guard)",
    "oomwise run",
    "--protect",
    changes_results=False,
)
_RECOMPUTE = Setting(
    "Recompute activations. Outside Hugging Face's models, use torch.utils.checkpoint",
    "model.gradient_checkpointing_enable()",
    changes_results=False,
)
SMALLER_STEP: Fix = [Advice("Halve the batch, and accumulate gradients over two", changes_results=True), _RECOMPUTE]

_ROLES_WITH_REMEDIES = ("activations", "optimizer state")
_SMALL_STATE_OPTIMIZER = re.compile(r"8bit|4bit|Adafactor|SGD", re.IGNORECASE)


class TrainingSetup(NamedTuple):
    batch_size: int | None
    is_checkpointed: bool
    is_low_precision: bool
    optimizer: str | None


def shrink_roles(roles: Mapping[str, int], setup: TrainingSetup) -> Fix:
    """Returns the savings that reach what fills the device and are not yet in use, the largest role first."""
    least_bytes = SMALLEST_SHARE * sum(roles.values())
    largest_first = sorted(roles.items(), key=lambda entry: -entry[1])
    fix: Fix = [one for role, size in largest_first if size >= least_bytes for one in _shrink(role, size, setup)]
    if not fix and not any(roles.get(role, 0) > least_bytes for role in _ROLES_WITH_REMEDIES):
        return SMALLER_STEP
    return fix or [
        Advice("The usual savings are all in use. Shorten the inputs, or use a larger device", changes_results=True)
    ]


def _shrink(role: str, size_bytes: int, setup: TrainingSetup) -> Iterator[Advice | Flag | Setting]:
    size = format_size(size_bytes)
    if role == "activations":
        if setup.batch_size != 1:
            batch = f"the batch of {setup.batch_size:,}" if setup.batch_size else "the batch"
            yield Advice(
                f"Activations take {size}. Halve {batch}, and accumulate gradients over two", changes_results=True
            )
            yield SPLIT_BATCH
        if not setup.is_checkpointed:
            yield _RECOMPUTE
        if not setup.is_low_precision:
            example = 'with torch.autocast("cuda", torch.bfloat16): ...'
            yield Advice("Mixed precision about halves activations", example, changes_results=True)
    elif role == "optimizer state" and not _SMALL_STATE_OPTIMIZER.search(setup.optimizer or ""):
        example = "optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())"
        yield Advice(
            f"Optimizer state takes {size}. In 8 bits it takes a quarter of that", example, changes_results=True
        )
    elif role == "gradients":
        yield Advice(f"Gradients take {size}. Train fewer weights: freeze layers, or use LoRA", changes_results=True)
    elif role == "parameters":
        smaller = "in 4 bits under LoRA" if setup.is_low_precision else "in bfloat16"
        yield Advice(f"Weights take {size}. Keep them {smaller}, or shard them over devices", changes_results=True)


def check_shapes(location: str | None) -> Advice:
    place = f"at {location}" if location else "on the line that failed"
    comment = f"Check the shapes {place}: a broadcast or a wrong index often makes such a size."
    return Advice(f"{comment}\nIf they are right, compute that one tensor in pieces", changes_results=False)


def set_allocator(settings: str, comment: str = "", is_windows: bool = False) -> SetEnv:
    return SetEnv(comment, ALLOCATOR_VARIABLE, settings, is_windows, changes_results=False)


def stores_numbers(holder: Holder) -> bool:
    """Whether `.item()` can stand in for the holder's tensors: they are scalars, and nothing stacks them."""
    return holder.graph_roots == "scalars" and not (holder.site and holder.site.stacked)


def detach(holder: Holder) -> Edit | Advice:
    """Keeps the holder's values without their autograd graphs."""
    if holder.graph_roots == "nested":
        template = "torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, {})"
    else:
        template = "{}.item()" if stores_numbers(holder) else "{}.detach()"
    if edit := edit_stored_value(holder, "Keep the value without its graph", template, changes_results=False):
        return edit
    if holder.type == "Tensor":
        comment = "At the end of each step, cut it off from the steps before"
        return edit_holder(holder, comment, "{0} = {0}.detach()", changes_results=True)
    name = expression_of(holder.path).removesuffix("[*]")
    return Advice(
        f"Where a value goes into `{name}`, store this instead", template.format("value"), changes_results=False
    )


def is_mapping(holder: Holder) -> bool:
    return holder.type in ("dict", "defaultdict", "OrderedDict")


def may_be_read(holder: Holder) -> bool:
    """Whether dropping the holder's items could change what the script computes."""
    return holder.site is None or holder.site.read


def empty(holder: Holder, comment: str) -> Edit:
    template = "{0} = None" if holder.length is None else "{0}.clear()"
    return edit_holder(holder, comment, template, changes_results=may_be_read(holder))


def release_freed_blocks(growth: Growth) -> Fix:
    """Goes with a fix that still keeps small tensors: in glibc's heap, each would trap a large freed block."""
    if growth.device != HOST or growth.rises[-1].after.heap_free is None:
        return []
    comment = "And let malloc give back the large blocks that are freed between the small ones"
    return [Setting(comment, LOWER_MMAP_THRESHOLD, changes_results=False)]
