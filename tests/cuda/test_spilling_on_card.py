"""Spilling on PyTorch's own CUDA allocator and streams."""

import re
import sys

import pytest
from harness import MIB, ROOT

from oomwise._base.sizes import parse_size

pytestmark = pytest.mark.needs(torch="2.9")
CAP = "torch.cuda.set_per_process_memory_fraction({} * 2**20 / torch.cuda.get_device_properties(0).total_memory)\n"
TRANSFORMER = """
import gc, torch, oomwise
from torch import nn
def train(rows, wrap=lambda net: net, steps=3):
    gc.collect(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    net = wrap(nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 12).cuda())
    adam = torch.optim.AdamW(net.parameters())
    for _ in range(steps):
        with torch.autocast("cuda", torch.bfloat16):
            loss = net(torch.randn(rows, 128, 256, device="cuda")).square().mean()
        loss.backward()
        adam.step()
        adam.zero_grad()
    return torch.cuda.max_memory_allocated()
"""
NO_WORKSPACES = {"CUBLAS_WORKSPACE_CONFIG": ":0:0"}


def run(project, source):
    done = project.call([sys.executable, project.write(source)], NO_WORKSPACES | {"LOCAL_WORLD_SIZE": "1"})
    assert done.returncode == 0, done.stderr
    return done


def moved_bytes(done):
    return [parse_size(size.replace(" ", "")) for size in re.findall(r"moved ([\d.]+ .iB) of activations", done.stderr)]


@pytest.mark.gpu
def test_ten_times_the_largest_plain_batch_moves_little_more_than_it_must(project):
    source = f"""{TRANSFORMER}{CAP.format(400)}
for largest in range(24, 0, -1):
    try:
        train(largest)
        break
    except torch.OutOfMemoryError:
        pass
{CAP.format(4000)}
print(largest, train(10 * largest))
{CAP.format(400)}
oomwise.protect()
train(10 * largest)
print(torch.cuda.host_memory_stats()["allocated_bytes.peak"])
assert torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"] is False
"""
    done = run(project, source)
    largest, peak_bytes, pinned_bytes = map(int, done.stdout.split())

    print(largest, peak_bytes / MIB, [size / MIB for size in moved_bytes(done)])
    assert 4 < largest < 24 and len(moved_bytes(done)) == 3 and pinned_bytes > 500 * MIB
    assert max(moved_bytes(done)) <= 1.5 * (peak_bytes - 400 * MIB)


WRAPPERS = {
    "DDP": "wrap = nn.parallel.DistributedDataParallel",
    "FSDP1": "wrap = lambda net: fsdp.FullyShardedDataParallel(net, auto_wrap_policy=lambda module, recurse, **_: "
    "recurse or isinstance(module, nn.TransformerEncoderLayer))",
    "FSDP2": "wrap = lambda net: [fsdp.fully_shard(part) for part in (*net.layers, net)][-1]",
}


@pytest.mark.gpu
def test_under_each_wrapper_of_a_rank(project):
    source = f"""{TRANSFORMER}{CAP.format(400)}
from torch.distributed import HashStore, destroy_process_group, fsdp, init_process_group
init_process_group("nccl", store=HashStore(), rank=0, world_size=1)
oomwise.protect()
"""
    done = run(project, source + "".join(f"{line}\ntrain(48, wrap, 2)\n" for line in WRAPPERS.values()))

    assert done.stderr.count(" ran out of memory; moved") == len(WRAPPERS)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("train(2, lambda net: torch.compile(net, backend='eager'))", "torch.compile"),
        ("nn.Linear(2, 2).cuda()(x); torch.compile(lambda x: x + 1, backend='eager')(x); train(2)", "torch.compile"),
        ("nn.Linear(2, 2).cuda()(x)\nwith torch.cuda.graph(torch.cuda.CUDAGraph()): torch.rand_like(x)", "CUDA graph"),
    ],
)
def test_what_cannot_be_spilled_is_named_once_and_still_runs(project, code, name):
    done = run(project, f"{TRANSFORMER}oomwise.protect()\nx = torch.ones(2, device='cuda')\n{code}")

    assert [name in line for line in done.stderr.splitlines() if line.startswith("oomwise:")] == [True]


@pytest.mark.gpu(values=True)
@pytest.mark.parametrize(
    "loop", ["contrastive(64, counts=[2**15] * 4)", "contrastive(200, False, True, 2, [2**15] * 3)"]
)
def test_the_numbers_are_the_same_on_a_third_of_the_memory(project, loop):
    source = f"""{(ROOT / "tests" / "support" / "plain_loops.py").read_text()}
import gc, oomwise
expected, peak_mib = {loop}, torch.cuda.max_memory_allocated() / 2**20
assert torch.equal({loop}, expected)
gc.collect(), torch.cuda.empty_cache()
{CAP.format("peak_mib / 3")}
oomwise.protect()
assert torch.equal({loop}, expected)
"""
    assert len(moved_bytes(run(project, source))) >= 3
