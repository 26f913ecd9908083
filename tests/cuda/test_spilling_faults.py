"""Spilling where CUDA's kernels, libraries and drivers do more than their schemas and errors say."""

import json
import subprocess
import sys
import textwrap

import operator_samples
import pytest

from oomwise.cures.spill import operators

pytestmark = pytest.mark.needs(torch="2.9")
PRELUDE = """
import ctypes, torch, oomwise
from torch import nn
oomwise.protect()
class Filling(nn.Linear):
    "Fills the card with activations, up to `free_mib`, and then calls `last`."
    def forward(self, last, free_mib=30):
        x = torch.zeros(5 << 20, device="cuda") * self.weight.sum()
        while torch.cuda.mem_get_info()[0] >= free_mib << 20:
            x = x.tanh()
        return x.sum() + last(x).sum()
def step(last, **options):
    net = Filling(2, 2).cuda()
    sgd = torch.optim.SGD(net.parameters())
    net(last, **options).backward()
    sgd.step()
    torch.cuda.empty_cache()
def replace_kernel(name, make):
    original = torch.library.get_kernel(f"aten::{name}", "CUDA")
    library.impl(name, make(original.call_boxed), "CUDA", with_keyset=True)
library = torch.library.Library("aten", "IMPL")
deep = nn.Sequential(*(one for _ in range(16) for one in (nn.Linear(1024, 1024), nn.Tanh())))
def train(*counts):
    sgd = torch.optim.SGD(deep.cuda().parameters())
    for count in counts:
        deep(torch.empty(count, 1024, device="cuda")).sum().backward()
        sgd.step()
"""


def in_front_of_the_card(project, source):
    """Returns the variables that load this C code before the null card."""
    library = project.folder / "first.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    return {"LD_PRELOAD": f"{library}:{project.null_card.environment()['LD_PRELOAD']}"}


def run(project, source, env=None):
    done = project.call([sys.executable, project.write(PRELUDE + textwrap.dedent(source))], env)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.gpu(memory_bytes=2**34)
def test_each_allocation_of_pytorchs_samples_is_refused_in_turn(project):
    env = in_front_of_the_card(project, operator_samples.SHIM) | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

    found = json.loads(project.call([sys.executable, operator_samples.__file__, "null-card", 1, 2], env).stdout)

    assert found.keys() == {"counts", "raised"} and found["counts"]["rescued"] > 200 * found["counts"]["raised"]
    # Only these take a buffer that cannot be met, so only these get room beforehand.
    in_place = {name.split()[0] for name in found["raised"] if not name.endswith("plain")}
    assert {f"aten::{name}_" for name in in_place} <= set(operators._SORTING)


@pytest.mark.gpu(memory_bytes=2**30)
def test_an_operator_that_runs_once_gets_room_for_its_buffers_beforehand(project):
    source = """
        table, places = torch.zeros(1024, device="cuda"), torch.zeros(4 << 20, dtype=torch.long, device="cuda")
        step(lambda x: table.index_put_((places,), x.detach()[: len(places)], accumulate=True))
    """
    assert "of memory; moved" in run(project, source).stderr


@pytest.mark.gpu(memory_bytes=2**30)
def test_a_kernel_that_was_launched_before_a_stale_error_is_not_launched_again(project):
    source = """
        runs = []
        replace_kernel("exp_", lambda original: lambda keys, x: runs.append(1) or original(keys, x))
        def last(x):
            x = x + 1
            ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1 << 40))
            return x.exp_()
        try:
            step(last, free_mib=900)
        except RuntimeError as error:
            print(len(runs), "cannot run again" in error.__notes__[0])
    """
    assert run(project, source).stdout == "1 True\n"


@pytest.mark.gpu(memory_bytes=2**30)
def test_a_library_that_asks_the_driver_costs_one_small_spill(project):
    source = """
        def kernel(original, keys, x):
            if torch.cuda.mem_get_info()[0] < 30 << 20:
                raise RuntimeError(message)
            return original(keys, x)
        replace_kernel("erf", lambda original: lambda *call: kernel(original, *call))
        for message in ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "FIND was unable to find an engine to execute this"):
            step(lambda x: x[:8].erf())
    """
    assert run(project, source).stderr.count("moved 80 MiB of activations") == 2


DRIVERS = {
    "no virtual memory": """
        int cuMemAddressReserve(void) { return 801; }
        int cuGetErrorString(int status, const char **text) { return *text = "operation not supported", 0; }
    """,
    "no large pins": """
        #include <stdlib.h>
        int cudaHostAlloc(void **at, size_t bytes) { return bytes > 1 << 24 || !(*at = malloc(bytes)); }
    """,
}


@pytest.mark.gpu(memory_bytes=600 << 20)
@pytest.mark.parametrize("name", DRIVERS)
def test_a_driver_that_lacks_a_feature(project, name):
    done = run(project, "train(64, 7900, 7900)", in_front_of_the_card(project, DRIVERS[name]))

    assert done.stderr.count("of activations to the host") == 2


@pytest.mark.gpu(memory_bytes=600 << 20)
def test_pinned_memory_goes_back_once_the_large_batches_have_passed(project):
    source = """
        for counts in ([64, 7900, 7900, 64], [64] * 8):
            train(*counts)
            print(torch.cuda.host_memory_stats()["allocated_bytes.current"] > 0)
    """
    assert run(project, source).stdout.split() == ["True", "False"]


@pytest.mark.gpu(memory_bytes=2**30)
def test_a_random_operator_that_runs_again_leaves_an_rnns_dropout_alone(project):
    source = """
        rnn, generator = nn.LSTM(8, 8, 2, dropout=0.5).cuda(), torch.cuda.default_generators[0]
        def draws_and_fails(original, keys, *args):
            result = original(keys, *args)
            if failures and failures.pop():
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return result
        replace_kernel("native_dropout", lambda original: lambda *call: draws_and_fails(original, *call))
        for failures in ([], [1]):
            torch.manual_seed(0)
            for _ in range(2):
                step(lambda x: nn.functional.dropout(rnn(x[:16].view(2, 1, 8))[0]), free_mib=900)
            print(generator.get_offset())
    """
    done = run(project, source)

    assert len(set(done.stdout.split())) == 1 and "step 3 ran out of memory" in done.stderr


@pytest.mark.gpu(memory_bytes=2**30, lag_launches=100_000)
def test_state_that_another_stream_still_copies_is_waited_for(project):
    source = """
        adam, staging = torch.optim.Adam(deep.cuda().parameters()), torch.cuda.Stream()
        deep(torch.empty(1, 1024, device="cuda")).sum().backward()
        adam.step()
        with staging:
            copies = [state["exp_avg"].to("cpu", non_blocking=True) for state in adam.state.values()]
        torch.cuda.empty_cache()
        torch.cuda.empty_cache = lambda: None  # it would wait too, but only after the block was given up
        with torch.no_grad():
            hidden = deep(torch.empty(1, 1024, device="cuda"))
            waits, synchronize = [], torch.cuda.synchronize
            torch.cuda.synchronize = lambda *device: waits.append(torch.cuda.memory_allocated()) or synchronize(*device)
            before_bytes = torch.cuda.memory_allocated()
            hidden.new_empty(torch.cuda.mem_get_info()[0] + (16 << 20), dtype=torch.uint8)
        print(waits[0] == before_bytes, torch.cuda.memory_allocated() < before_bytes)
    """
    assert run(project, source).stdout == "True True\n"
