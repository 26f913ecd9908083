"""What the null card stands in for, and how it refuses the rest."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
from harness import MIB


@pytest.fixture(autouse=True)
def only_on_the_null_card(project):
    if not project.null_card:
        pytest.skip("tests the null card itself")


def output_of(project, source, env=None):
    project.write("import json, os, sys, torch\nfrom torch import nn\n" + textwrap.dedent(source))
    done = project.call([sys.executable, "train.py"], env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


TRAIN = """
def train(model, *shape):
    inputs, model = torch.randn(shape, device="cuda"), model.cuda()
    with torch.autocast("cuda"):
        output = model(inputs)
    (output[0] if isinstance(output, tuple) else output).float().sum().backward()
    return all(weight.grad.shape == weight.shape for weight in model.parameters() if weight.requires_grad)
"""


@pytest.mark.gpu(devices=2, architecture=90)
def test_cudnn_attention_graphs_and_peers_run(project):
    ran = output_of(
        project,
        TRAIN
        + textwrap.dedent("""
        from torch.nn.attention import SDPBackend, sdpa_kernel
        ran = [train(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 8, 2)), 2, 3, 32, 32)]
        ran += [train(kind(16, 32, 2, dropout=0.1, bidirectional=True), 5, 4, 16) for kind in (nn.LSTM, nn.GRU, nn.RNN)]
        ran += [train(nn.DataParallel(nn.Linear(8, 8)), 4, 8)]
        torch.backends.cudnn.benchmark = True
        ran += [train(nn.Conv3d(3, 8, 3), 2, 3, 8, 8, 8)]
        for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
            with sdpa_kernel(backend):
                ran += [train(nn.TransformerEncoderLayer(256, 4, dropout=0, batch_first=True), 2, 128, 256)]
        matrix, graph = torch.ones(8, 8, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            product = matrix * 2
        graph.replay()
        ran += [torch.ones(8).pin_memory().is_pinned(), not torch.ones(8).is_pinned()]
        ran += [torch.arange(5).cuda().to("cuda:1").tolist() == [0, 1, 2, 3, 4]]
        print(json.dumps(ran))
        """),
    )
    assert ran == [True] * 12


@pytest.mark.gpu
def test_one_rank_of_four_needs_no_peers_and_fsdp_shards_its_weights(project):
    weights_mib = output_of(
        project,
        TRAIN
        + textwrap.dedent("""
        from torch.distributed import fsdp
        from torch.distributed._composable.fsdp import fully_shard
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=4)
        sizes = []
        for wrap in (nn.parallel.DistributedDataParallel, fsdp.FullyShardedDataParallel, fully_shard):
            layer = nn.Linear(4096, 4096, bias=False, device="cuda")
            model = wrap(layer) or layer
            assert train(model, 8, 4096)
            sizes.append(sum(getattr(one, "_local_tensor", one).nbytes for one in model.parameters()) >> 20)
        print(json.dumps(sizes))
        torch.distributed.destroy_process_group()
        """),
    )
    assert weights_mib == [64, 16, 16]


@pytest.mark.gpu
@pytest.mark.needs(triton="3")
def test_tritons_launcher_runs(project):
    source = """
        import triton, triton.language as tl
        @triton.jit
        def fill(pointer):
            tl.store(pointer + tl.arange(0, 8), 1.0)
        print(json.dumps(fill[(1,)](torch.empty(8, device="cuda")).n_regs))
    """
    assert output_of(project, source, {"TRITON_CACHE_DIR": str(project.folder)}) > 0


@pytest.mark.gpu(memory_bytes=1024 * MIB, context_bytes=100 * MIB, hidden_bytes=24 * MIB, architecture=86)
@pytest.mark.parametrize("conf", ["", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_each_allocator_fills_the_card_and_nvml_sees_it(project, conf):
    source = """
        import pynvml
        kept = []
        try:
            while True:
                kept.append(torch.empty(100 << 20, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            pynvml.nvmlInit()
            (user,) = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        seen = [len(kept), user.pid == os.getpid(), user.usedGpuMemory >> 20, *torch.cuda.mem_get_info()]
        print(json.dumps([*seen, *torch.cuda.get_device_capability()]))
    """
    assert output_of(project, source, {"PYTORCH_CUDA_ALLOC_CONF": conf}) == [9, True, 1000, 0, 1024 * MIB, 8, 6]


@pytest.mark.gpu(lag_launches=10)
def test_a_block_freed_across_streams_comes_back_late(project):
    source = """
        def active_mib():
            torch.empty(1, device="cuda")  # the allocator polls its events at each request
            return torch.cuda.memory_stats()["active_bytes.all.current"] >> 20
        counter, shared = torch.zeros(1, device="cuda"), torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
        shared.record_stream(torch.cuda.Stream())
        del shared
        print(json.dumps([(active_mib(), counter.add_(1))[0] for _ in range(12)]))
    """
    assert output_of(project, source) == [64] * 10 + [0] * 2


@pytest.mark.gpu
def test_other_calls_fail_by_name_and_a_forked_child_cannot_use_the_card(project):
    project.write("""
        import ctypes, os, torch
        matrix = torch.ones(64, 64, device="cuda")
        for work in (torch.fft.fft, torch.linalg.svd):
            try:
                work(matrix)
            except RuntimeError:
                print("refused", flush=True)
        if not os.fork():
            os._exit(ctypes.CDLL("libcuda.so.1").cuInit(0))
        print(os.waitstatus_to_exitcode(os.wait()[1]), (matrix + 1).shape[0])
    """)

    done = project.call([sys.executable, "train.py"])

    assert done.stdout.split() == ["refused", "refused", "3", "64"]
    assert "cannot stand in for cufftCreate" in done.stderr and "cannot stand in for cusolverDnCreate" in done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        (["colour=red", "true"], {}, "has no field 'colour'"),
        (["devices=two", "true"], {}, "devices must be a whole number"),
        (["devices=99", "true"], {}, "1 to 16 devices"),
        (["no-such-program"], {}, "cannot run no-such-program"),
        (["true"], {"CC": "no-such-compiler", "XDG_CACHE_HOME": "cache"}, "install a C compiler"),
    ],
)
def test_what_cannot_work_gets_one_line(project, words, variables, message):
    done = project.call([sys.executable, "-m", "oomwise.null_card", *words], variables)

    assert done.returncode == 1 and message in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.gpu
def test_processes_that_build_at_once_end_up_with_one_library(project):
    build = (
        "from oomwise.null_card.build import build_library\n"
        "print(*{one.stat().st_ino for one in build_library().parent.iterdir()})"
    )
    variables = os.environ | {"XDG_CACHE_HOME": str(project.folder)}
    builders = [subprocess.Popen([sys.executable, "-c", build], env=variables, stdout=subprocess.PIPE) for _ in "ab"]

    first, second = (builder.communicate()[0].split() for builder in builders)
    assert len(first) == 1 and first == second
