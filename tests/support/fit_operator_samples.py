"""Runs PyTorch's own samples of its operators and modules on inputs that depend on a weight. Start it under `fit`:

    oomwise fit --show-output --gpu CARD fit_operator_samples.py STRIDE SAMPLES

A sample counts if the CPU can run it. The outcome goes to standard output, as JSON after the word OUTCOME.
"""

import collections
import itertools
import json
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

from oomwise.simulate.fit.loops.skipping import LoopSkipper
from oomwise.simulate.fit.session import RehearsalSession


class CannotTell(Exception):
    pass


def give_up(self, *arguments):
    raise CannotTell(arguments[-1])


def on_card(value, weight):
    def move(tensor):
        moved = tensor.detach().cuda()
        return (moved * weight).detach().requires_grad_(tensor.requires_grad) if moved.is_floating_point() else moved

    moved = tree_map_only(torch.Tensor, move, value)
    return tree_map_only((str, torch.device), lambda one: "cuda" if str(one) == "cpu" else one, moved)


def with_backward(results):
    if roots := [one for one in tree_leaves(results) if isinstance(one, torch.Tensor) and one.requires_grad]:
        torch.autograd.backward(roots, [torch.ones_like(one) for one in roots])


def operator_calls(info, samples):
    for sample in itertools.islice(info.sample_inputs("cpu", torch.float32, info.supports_autograd), samples):
        yield lambda _: info.op, ([sample.input, *sample.args], sample.kwargs)


def module_calls(info, samples):
    inputs = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=True)
    for sample in itertools.islice((one for one in inputs if one.forward_input), samples):
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        yield module.to, (sample.forward_input.args, sample.forward_input.kwargs)


def main(stride, samples):
    warnings.simplefilter("ignore")
    RehearsalSession._stop = give_up  # so that one sample does not end the others
    LoopSkipper.work_started = lambda *_: None
    weight, counts, failures = torch.nn.Linear(1, 1).cuda().bias.detach()[0], collections.Counter(), {}
    entries = [(one, operator_calls) for one in op_db if torch.float32 in one.supported_dtypes("cuda")]
    for info, calls_of in [*entries, *((one, module_calls) for one in module_db)][::stride]:
        try:
            calls = list(calls_of(info, samples))
        except Exception:  # its samples need another device
            continue
        print(info.name, file=sys.stderr, flush=True)  # in case it crashes
        for function_on, (args, kwargs) in calls:
            try:
                with_backward(function_on("cpu")(*args, **kwargs))
            except Exception:
                continue
            try:
                moved_args, moved_kwargs = on_card((args, kwargs), weight)
                with_backward(function_on("cuda")(*moved_args, **moved_kwargs))
                counts["ran"] += 1
            except Exception as error:
                counts[kind := "cannot tell" if isinstance(error, CannotTell) else "raised"] += 1
                failures[f"{info.name} {getattr(info, 'variant_test_name', '')}".strip()] = kind, str(error)[:150]
    print("OUTCOME", json.dumps({"counts": counts, "failures": failures}), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
