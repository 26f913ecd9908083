"""Refuses each allocation of PyTorch's own samples of its operators and modules in turn, under spilling.

Run as a script, it judges every STRIDE-th of them and prints the outcome as JSON:

    python operator_samples.py simulated|null-card STRIDE SAMPLES

The simulated GPU computes before it allocates, so it shows a value that a second run changes. The null card runs
CUDA's own host code, so it shows a storage that is too small and a kernel that is launched twice.
"""

import collections
import contextlib
import copy
import ctypes
import gc
import itertools
import json
import sys
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

import oomwise
from oomwise.cures.spill import spilling
from oomwise.probe import accelerators

# Goes before the null card in LD_PRELOAD. With PYTORCH_NO_CUDA_MEMORY_CACHING, each tensor is one cudaMalloc.
SHIM = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
long allocations, refused, launches;
int cudaMalloc(void **at, size_t bytes) {
    if (++allocations == refused) return 2;
    return ((int (*)(void **, size_t))dlsym(RTLD_NEXT, "cudaMalloc"))(at, bytes);
}
int cudaLaunchKernel(void) { return ++launches, 0; }
int __cudaLaunchKernel(void) { return ++launches, 0; }
int cudnnRNNBackwardData_v8(void) { return ++launches, 0; }
"""
MOST_ALLOCATIONS = 40


class Simulated:
    device = "cpu"

    def __init__(self):
        self.context = oomwise.simulated_gpu("8GiB")
        torch.use_deterministic_algorithms(True, warn_only=True)  # it fills the memory that nothing has written

    @contextlib.contextmanager
    def refusing(self, position):
        device, taken = accelerators.simulated.device, itertools.count(1)
        take = device._take_block

        def take_block(size_bytes):
            self.allocations = next(taken)
            if self.allocations == position:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")
            return take(size_bytes)

        self.allocations, device._take_block = 0, take_block
        try:
            yield
        finally:
            del device._take_block

    def outcome(self, tensors):
        values = [one.detach().to_dense().cpu().resolve_conj().resolve_neg() for one in tensors]
        return [(one.shape, one.flatten().clone().view(torch.uint8).numpy().tobytes()) for one in values], torch.rand(
            ()
        )


class NullCard:
    device = "cuda"

    def __init__(self):
        self.context, self._shim = contextlib.nullcontext(), ctypes.CDLL(None)
        self._reruns_of_writers = 0
        run_operator = spilling.Spilling.run_operator

        def watch(spiller, op, args, kwargs, run):
            def counted(**options):
                before = self._count("launches").value
                self._reruns_of_writers += any(launched) and _updates_an_input(op)
                try:
                    return run(**options)
                finally:
                    launched.append(self._count("launches").value > before)

            launched = []
            return run_operator(spiller, op, args, kwargs, counted)

        spilling.Spilling.run_operator = watch

    def _count(self, name):
        return ctypes.c_long.in_dll(self._shim, name)

    @contextlib.contextmanager
    def refusing(self, position):
        self._count("allocations").value, self._count("refused").value, self._reruns_of_writers = 0, position, 0
        try:
            yield
        finally:
            self.allocations, self._count("refused").value = self._count("allocations").value, 0

    def outcome(self, tensors):
        dense = [one for one in tensors if one.layout is torch.strided and one.numel()]
        ends = [one.storage_offset() + sum((n - 1) * step for n, step in zip(one.shape, one.stride())) for one in dense]  # noqa: B905
        too_small = [end * one.itemsize >= one.untyped_storage().nbytes() for end, one in zip(ends, dense, strict=True)]
        offset = torch.cuda.default_generators[0].get_offset()
        return [one.shape for one in tensors], any(too_small), self._reruns_of_writers, offset


def _updates_an_input(op):
    """BatchNorm's statistics do not count. They are put back, which the simulated GPU shows."""
    written = [one for one in op._schema.arguments if one.name == "reserve" or (one.alias_info and one.is_write)]
    is_overwritten = op._schema.name in ("aten::copy_", "aten::fill_", "aten::zero_")
    return not is_overwritten and any(not (one.is_out or one.name.startswith("running_")) for one in written)


def tensors_in(value):
    return [one for one in tree_leaves(value) if isinstance(one, torch.Tensor)]


def fresh(value, with_gradients=False):
    def copy_of(one):
        if not isinstance(one, torch.Tensor):
            return one
        return one.detach().clone().cuda().requires_grad_(with_gradients and one.requires_grad)

    return tree_map(copy_of, value)


def with_backward(call, inputs):
    results = tensors_in(call())
    if roots := [one for one in results if one.requires_grad]:
        torch.autograd.backward(roots, [torch.ones_like(one) for one in roots])
    return results + [one.grad for one in inputs if one.grad is not None]


def operator_cases(info, device, samples):
    """Yields functions that each prepare one call, and return it with the tensors that it may change."""
    for sample in itertools.islice(info.sample_inputs(device, torch.float32, info.supports_autograd), samples):
        given = [sample.input, *sample.args], sample.kwargs

        def plain(given=given):
            args, kwargs = fresh(given, with_gradients=True)
            inputs = tensors_in((args, kwargs))
            return lambda: with_backward(lambda: info.op(*args, **kwargs), inputs), inputs

        def in_place(given=given):
            args, kwargs = fresh(given)
            return lambda: info.inplace_variant(*args, **kwargs), tensors_in((args, kwargs))

        def into_empty(given=given):
            args, kwargs = fresh(given)
            out = tree_map(lambda one: one.new_empty(0), info.op(*args, **kwargs))
            return lambda: info.op(*args, **kwargs, out=out), tensors_in((args, kwargs, out))

        yield from [plain] + [in_place] * bool(info.inplace_variant) + [into_empty] * info.supports_out


def module_cases(info, device, samples):
    inputs = info.module_inputs_func(info, device=device, dtype=torch.float32, requires_grad=True, training=True)
    for sample in itertools.islice((one for one in inputs if one.forward_input), samples):
        original = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)

        def trained(sample=sample, original=original):
            module = copy.deepcopy(original).cuda()
            args, kwargs = fresh((sample.forward_input.args, sample.forward_input.kwargs), with_gradients=True)
            leaves = [*tensors_in((args, kwargs)), *module.parameters()]
            return lambda: with_backward(lambda: module(*args, **kwargs), leaves), [*leaves, *module.buffers()]

        yield trained


def run_case(card, prepare, position):
    torch.manual_seed(0)
    call, changed = prepare()
    spiller = spilling.Spilling()
    spiller.start()
    try:
        with card.refusing(position):
            results = tensors_in(call())
    finally:
        spiller.stop()
    return card.outcome(results + changed)


def judge(card, name, prepare, counts, names):
    try:
        expected = run_case(card, prepare, 0)
        allocations = card.allocations
        if run_case(card, prepare, 0) != expected:
            raise ValueError("it differs from run to run")
    except Exception:  # this device cannot run it
        counts["skipped"] += 1
        return
    counts["samples"] += 1
    for position in range(1, min(allocations, card.allocations, MOST_ALLOCATIONS) + 1):
        try:
            verdict = "rescued" if run_case(card, prepare, position) == expected else "wrong"
        except Exception as error:
            verdict = "raised" if "out of memory" in str(error) else "broken"
        counts[verdict] += 1
        if verdict != "rescued":
            names[verdict].add(f"{name} {prepare.__name__}")


def main(kind, stride, samples):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    warnings.simplefilter("ignore")
    card = Simulated() if kind == "simulated" else NullCard()
    counts, names = collections.Counter(), collections.defaultdict(set)
    entries = [(one, operator_cases) for one in op_db] + [(one, module_cases) for one in module_db]
    with card.context:
        for info, cases_of in entries[:: int(stride)]:
            torch.manual_seed(0)
            cases = []
            with contextlib.suppress(Exception):  # its samples need values, or another dtype
                cases += cases_of(info, card.device, int(samples))
            for prepare in cases:
                gc.freeze()  # each rescue collects garbage
                judge(card, info.name, prepare, counts, names)
    print(json.dumps({"counts": counts, **{verdict: sorted(some) for verdict, some in names.items()}}))


if __name__ == "__main__":
    main(*sys.argv[1:])
