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
    from oomwise.evidence.records import FrameworkSettings, Holder

ALLOCATOR_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
LOWER_MMAP_THRESHOLD = "import ctypes; ctypes.CDLL(None).mallopt(-3, 65536)  # M_MMAP_THRESHOLD"
SPLIT_BATCH = Flag(
    "Split a batch that does not fit, with the same gradients (in a plain loop, use oomwise.Guard)",
    "oomwise run",
    "--protect",
    changes_results=False,
)
_RECOMPUTE_BLOCKS = Advice(
    "Recompute the activations of each large block",
    "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)",
    changes_results=False,
)
_RECOMPUTE = Setting("Recompute activations", "model.gradient_checkpointing_enable()", changes_results=False)
# For a job of which nothing is known.
SMALLER_STEP: Fix = [
    Advice("Halve the batch, and accumulate gradients over two", changes_results=True),
    Advice(
        "Recompute activations, with torch.utils.checkpoint or, for Hugging Face's models",
        "model.gradient_checkpointing_enable()",
        changes_results=False,
    ),
]

_ALL_IN_USE = Advice(
    "The usual savings are all in use. Shorten the inputs, or use a larger device", changes_results=True
)
_ROLES_WITH_REMEDIES = ("activations", "optimizer state")
_SMALL_STATE_OPTIMIZER = re.compile(r"8bit|4bit|Adafactor|SGD", re.IGNORECASE)


class TrainingSetup(NamedTuple):
    batch_size: int | None
    is_checkpointed: bool
    is_low_precision: bool
    optimizer: str | None
    can_checkpoint: bool = False
    has_bfloat16: bool = True
    has_run_a_model: bool = True
    phase: str | None = None
    evaluation_size: int | None = None
    evaluation_location: str | None = None
    settings: FrameworkSettings | None = None

    def value(self, setting: str) -> int | None:
        return self.settings.values.get(setting) if self.settings else None

    @property
    def mixed_precision(self) -> str | None:
        return "bfloat16" if self.value("bf16") else "float16" if self.value("fp16") else None

    def in_settings(self, comment: str, code: str, changes_results: bool) -> Advice:
        """Returns advice to give `code` to the framework's own class, at the user's line."""
        assert self.settings is not None
        place = f" at {self.settings.location}" if self.settings.location else ""
        return Advice(f"{comment}. In the {self.settings.type}{place}, set", code, changes_results=changes_results)


def smaller_evaluation(setup: TrainingSetup, rows: int | None = None) -> Advice:
    now = setup.value("per_device_eval_batch_size") or setup.evaluation_size
    rows = rows or (now and max(1, now // 2))
    if setup.value("per_device_eval_batch_size"):
        return setup.in_settings("Evaluate fewer rows at a time", f"per_device_eval_batch_size={rows}", False)
    place = f" at {setup.evaluation_location}" if setup.evaluation_location else ""
    if setup.settings:
        return Advice(
            "Give the evaluation's DataLoader a smaller batch", f"batch_size={rows or '...'}", changes_results=False
        )
    example = f"torch.cat([model(part) for part in inputs.split({rows or '...'})])"
    return Advice(f"Evaluate{place} in pieces, or with a smaller batch_size", example, changes_results=False)


def smaller_step(setup: TrainingSetup) -> Fix:
    """Returns what makes the work in progress smaller, where nothing tells what fills memory."""
    if not setup.has_run_a_model:
        return [
            Advice("No batch had run yet. Build or load less at once, or use a smaller dtype", changes_results=True)
        ]
    return list(_shrink_activations("", setup)) or [_ALL_IN_USE]


def shrink_roles(roles: Mapping[str, int], setup: TrainingSetup) -> Fix:
    """Returns the savings that reach what fills the device and are not yet in use, the largest role first."""
    least_bytes = SMALLEST_SHARE * sum(roles.values())
    if roles.get("activations") and roles.get("temporaries"):  # the same remedies reach both
        roles = {**roles, "activations": roles["activations"] + roles["temporaries"], "temporaries": 0}
    largest_first = sorted(roles.items(), key=lambda entry: -entry[1])
    fix: Fix = [one for role, size in largest_first if size >= least_bytes for one in _shrink(role, size, setup)]
    if not fix and not any(roles.get(role, 0) > least_bytes for role in _ROLES_WITH_REMEDIES):
        return smaller_step(setup)
    return fix or [_ALL_IN_USE]


def _shrink_activations(opening: str, setup: TrainingSetup) -> Iterator[Advice | Flag | Setting]:
    if setup.phase == "evaluation":
        if setup.evaluation_size != 1:
            yield smaller_evaluation(setup)
        return
    is_trainer, size = setup.value("per_device_train_batch_size"), setup.batch_size
    accumulation = setup.value("gradient_accumulation_steps") or setup.value("accumulate_grad_batches") or 1
    halve = f"{opening}Halve {f'the batch of {size:,}' if size else 'the batch'}, and accumulate gradients over two"
    if is_trainer and is_trainer > 1:
        values = f"per_device_train_batch_size={is_trainer // 2}, gradient_accumulation_steps={2 * accumulation}"
        yield from (setup.in_settings(halve, values, True), SPLIT_BATCH)
    elif size != 1 and not is_trainer:
        values = f"accumulate_grad_batches={2 * accumulation}"
        yield setup.in_settings(halve, values, True) if setup.settings else Advice(halve, changes_results=True)
        yield SPLIT_BATCH
    if not setup.is_checkpointed:
        if setup.can_checkpoint and is_trainer:
            yield setup.in_settings("Recompute activations", "gradient_checkpointing=True", False)
        else:
            yield _RECOMPUTE if setup.can_checkpoint else _RECOMPUTE_BLOCKS
    if opening and not setup.is_low_precision:
        comment, short = "Mixed precision about halves activations", "bf16" if setup.has_bfloat16 else "fp16"
        if setup.settings:
            lightning = "bf16-mixed" if setup.has_bfloat16 else "16-mixed"
            yield setup.in_settings(comment, f"{short}=True" if is_trainer else f'precision="{lightning}"', True)
        elif setup.has_bfloat16:
            yield Advice(comment, 'with torch.autocast("cuda", torch.bfloat16): ...', changes_results=True)
        else:
            example = 'with torch.autocast("cuda", torch.float16): ...'
            yield Advice(f"{comment}. On this GPU it needs a GradScaler", example, changes_results=True)


def _shrink(role: str, size_bytes: int, setup: TrainingSetup) -> Iterator[Advice | Flag | Setting]:
    size = format_size(size_bytes)
    if role in ("activations", "temporaries") and setup.has_run_a_model:
        yield from _shrink_activations(f"{role.capitalize()} take {size}. ", setup)
    elif role == "variables":
        yield Advice(f"Your variables hold {size}. Keep on the device only what the step needs", changes_results=False)
    elif role == "optimizer state" and not _SMALL_STATE_OPTIMIZER.search(setup.optimizer or ""):
        comment = f"Optimizer state takes {size}. In 8 bits it takes a quarter of that"
        if setup.value("per_device_train_batch_size"):
            yield setup.in_settings(comment, 'optim="adamw_bnb_8bit"', True)
        else:
            yield Advice(comment, "optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())", changes_results=True)
    elif role == "gradients":
        yield Advice(f"Gradients take {size}. Train fewer weights: freeze layers, or use LoRA", changes_results=True)
    elif role == "parameters":
        smaller = "in 4 bits under LoRA" if setup.is_low_precision else f"in {'b' * setup.has_bfloat16}float16"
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
