"""Fixes that suit the figures, the phase and the PyTorch version."""

import re
import shlex

from oomwise._base.sizes import GIB
from oomwise.diagnose.allocation import SMALLER_STEP
from oomwise.diagnose.logs.failure_context import FailureContext

_HUGE_HOST_REQUEST_BYTES = 64 * GIB
_FIRST_WITH_OPTIONS = (1, 10)

_BY_PHASE = {
    "load": "# Loading fails, so the size of a step is not at fault. Read weights onto the CPU first, and if the\n"
    "# model itself is too large, use a 16-bit dtype, quantise it or shard it:\n"
    'torch.load(path, map_location="cpu")',
    "save": "# Saving gathers a second copy of the weights. Save shards, or gather to the CPU:\n"
    "# torch.distributed.checkpoint, or FSDP's offload_to_cpu=True",
    "optimizer": "# The optimizer's state and temporaries do not fit. Use an 8-bit one, or drop the temporaries:\n"
    "torch.optim.AdamW(model.parameters(), foreach=False)",
    "evaluation": "# Evaluate fewer rows at a time, keep only reduced results, and build no graph:\n"
    "with torch.no_grad(): ...",
}
_BY_KILLER = {
    "slurm": "# Or ask Slurm for more: sbatch --mem=...",
    "container": "# Or raise the container's limit: resources.limits.memory, or docker run --memory",
    "eviction": "# Or set resources.requests.memory to what the job needs.",
    "ray": "# Or run fewer tasks on each node, by giving each more num_cpus.",
    "worker": "# Or lower num_workers and prefetch_factor.",
}


def rerun(scene: FailureContext, purpose: str, options: str = "") -> str:
    """The command that records the job, under a comment that says what it would show."""
    own = [frame for frame in scene.event.frames if frame.is_users]
    if any(re.match(r"<ipython|In ?\[|.*ipykernel", frame.file) for frame in own):
        return (
            f"# {purpose}, use `oomwise run` on it as a script, or in the notebook:\nwith oomwise.watch() as run: ..."
        )
    scripts = (frame.file for frame in own if frame.function == "<module>" and frame.file.endswith(".py"))
    script = scene.setup.script or next(scripts, None)
    how = "with your usual arguments" if script else "with your own script and arguments"
    script = shlex.quote(f"./{script}" if script and script.startswith("-") else script or "train.py")
    launcher = f"-- {scene.setup.launcher} " if scene.setup.launcher else ""
    return f"# {purpose}, run it again {how}:\noomwise run {options}{launcher}{script}"


def for_fragmentation(scene: FailureContext) -> str:
    details, setup, where = scene.event.details, scene.setup, scene.event.sign.where
    if where == "xpu":
        return "# Keep shapes constant. Recent versions of PyTorch also take:\n" + (
            "export PYTORCH_ALLOC_CONF=expandable_segments:True"
        )
    is_before_options = not details.option and (setup.torch_version or _FIRST_WITH_OPTIONS) < _FIRST_WITH_OPTIONS
    if details.style == "1.0" or (details.style == "1.4" and is_before_options):
        return "# This PyTorch has no allocator options. Upgrade it, or pad batches to a few fixed shapes."
    is_hip = where == "hip" and details.variable != "PYTORCH_CUDA_ALLOC_CONF"
    variable = "PYTORCH_HIP_ALLOC_CONF" if is_hip else "PYTORCH_CUDA_ALLOC_CONF"
    export = f"{'set' if setup.is_windows else 'export'} {variable}"
    if details.style == "1.4":
        since = "" if details.option or setup.torch_version else " It needs PyTorch 1.10 or later."
        return f"# This can slow training; PyTorch 2.1 has a better cure.{since}\n{export}=max_split_size_mb:128"
    if setup.is_windows or setup.lacks_expandable_segments:
        return f"# This platform has no expandable segments. This can slow training:\n{export}=max_split_size_mb:128"
    if setup.has_expandable_segments:
        return "# The log shows expandable segments already on. Check that they are set before torch starts.\n" + rerun(
            scene, "To see what pins the memory", "--trace "
        )
    if details.variable == "PYTORCH_ALLOC_CONF":
        remark = "# PyTorch 2.9 ignores this in PYTORCH_ALLOC_CONF, so use the older name:"
        return f"{remark}\n{export}=expandable_segments:True"
    return f"{export}=expandable_segments:True"


def for_full_device(scene: FailureContext) -> str:
    if scene.phase in _BY_PHASE and not (scene.phase == "optimizer" and scene.ran_long):
        return _BY_PHASE[scene.phase]
    return SMALLER_STEP


def for_host_refusal(scene: FailureContext) -> str:
    name, requested = scene.event.sign.name, scene.event.figures.requested
    if name == "paging-file":
        return "# Each DataLoader worker loads PyTorch again. Lower num_workers, or enlarge Windows' paging file."
    if name == "mmap" and requested and requested < GIB:
        return "# Each tensor kept from a worker holds a mapping. Clone what you keep, or raise vm.max_map_count."
    if requested and requested >= _HUGE_HOST_REQUEST_BYTES:
        return (
            "# Check the shapes: a broadcast or a wrong index often makes such a size. If it is right, work in pieces."
        )
    return "# Check `ulimit -v` and the free RAM, and load the data in pieces.\n" + rerun(
        scene, "To see what holds the rest"
    )


def for_kill(scene: FailureContext, killers: list[str]) -> str:
    remedies = [_BY_KILLER[name] for name in _BY_KILLER if name in killers][:1]
    return "\n".join([rerun(scene, "To see what fills host memory"), *remedies])
