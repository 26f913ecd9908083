"""Prints the peak that PyTorch's MemTracker finds for a row's job, on fake CUDA tensors."""

import sys

import jobs
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.fsdp import FSDPModule
from torch.optim.optimizer import _foreach_supported_types
from torch.testing._internal.distributed.fake_pg import FakeStore


def convert(model, function, recurse=True):
    """Stands in for `Module._apply`, which cannot swap fake parameters and so fails in `.cuda()` and `.to()`."""
    converted = {}
    for module in model.modules() if recurse else [model]:
        for tensors in (module._parameters, module._buffers):
            for name, old in tensors.items():
                if old is not None and old not in converted:
                    with torch.no_grad():
                        new = function(old)
                    is_new_weight = new is not old and tensors is module._parameters
                    converted[old] = torch.nn.Parameter(new, old.requires_grad) if is_new_weight else new
                tensors[name] = converted.get(old)
    return model


def timm_model(name):
    """timm reads values while it builds a model, so it does that outside the fake mode."""
    import timm

    with unset_fake_temporarily(), torch.device("meta"):
        model = timm.create_model(name)
    return model.to_empty(device="cuda")


def clear_obstacles():
    """Works around what would stop the tracker or mislead it, so that it is judged on its figures."""
    torch.nn.Module._apply = convert
    jobs.models.timm_model = timm_model
    # This initialiser reads values.
    torch.nn.init.trunc_normal_ = lambda tensor, *args, **kwargs: tensor
    # The tracker hooks each parameter to label its gradient, and FSDP1's views of parameters take no such hook.
    register = torch.Tensor.register_post_accumulate_grad_hook
    torch.Tensor.register_post_accumulate_grad_hook = lambda tensor, hook: (
        register(tensor, hook) if tensor.is_leaf else tensor.register_hook(lambda gradient: None)
    )
    # Optimizers would skip their foreach kernels for fake tensors, and the tracker would miss the temporaries.
    _foreach_supported_types.append(FakeTensor)
    update = MemTracker._update_peak_stats

    # Visiting every module after every operator takes minutes, and the total does not depend on it.
    def update_total_alone(tracker, state):
        modules, tracker.memory_tracking = tracker.memory_tracking, {}
        update(tracker, state)
        tracker.memory_tracking = modules

    MemTracker._update_peak_stats = update_total_alone


def main(name):
    clear_obstacles()
    if jobs.RANKS > 1:
        torch.distributed.init_process_group("fake", rank=0, world_size=jobs.RANKS, store=FakeStore())
        # A mesh needs real tensors.
        jobs.mesh()
    # The second step is the first with the optimizer's state, and the tracker has no cache for a third to change.
    jobs.STEPS = 2
    job = jobs.job_of(name)
    with FakeTensorMode(allow_non_fake_inputs=True):
        with torch.device("cuda"):
            model, optimizer, *batch = next(job)
        if isinstance(model, FSDPModule):
            # DTensor tries each new operator on fake tensors of unsharded size, which the tracker would count.
            next(job)
            tracker = FSDPMemTracker(model, optimizer)
        else:
            tracker = MemTracker()
            tracker.track_external(model, optimizer, *batch)
        with tracker:
            for _ in job:
                tracker.reset_mod_stats()
    print(max(peak["Total"] for device, peak in tracker.get_tracker_snapshot("peak").items() if device.type == "cuda"))


if __name__ == "__main__":
    main(sys.argv[1])
