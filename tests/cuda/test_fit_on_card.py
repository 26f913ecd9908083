"""`fit`'s CUDA engine, which brings its own null card."""

import json
import sys
import textwrap

import pytest
from harness import MIB, ROOT

from oomwise.evidence.cards import CARDS

pytestmark = [pytest.mark.gpu, pytest.mark.needs(torch="2.10")]

START = "import json, sys, torch\nfrom torch import nn\nfrom torch.nn import functional as F\n"
TRAIN = """
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        loss = compute_loss()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
VISION = """
import torchvision
model, dtype, images = torchvision.models.{}().cuda(), {}, torch.randn(32, 3, 224, 224).cuda()
compute_loss = lambda: model(images).logsumexp(1).mean()
"""
LANGUAGE = """
import transformers as hf
with torch.device("cuda"):
    model, dtype = hf.AutoModelForCausalLM.from_config(hf.{}).train(), {}
tokens = torch.randint(1000, (4, 1024)).cuda()
compute_loss = lambda: model(input_ids=tokens, labels=tokens, use_cache=False).loss
"""
LLAMA = "LlamaConfig(hidden_size=1024, intermediate_size=4096, num_hidden_layers=4, num_key_value_heads=4)"
SHARDED = """
from torch.distributed.fsdp import fully_shard
for part in (*model.model.layers, model):
    fully_shard(part)
"""
REPLICATED = """
torch.distributed.init_process_group("nccl")
model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
"""
JOBS = {
    "checkpointed Llama": LANGUAGE.format(LLAMA, None) + "model.bfloat16().gradient_checkpointing_enable()",
    "Llama with FSDP2": LANGUAGE.format(LLAMA, "torch.bfloat16") + SHARDED,
    "GPT-2": LANGUAGE.format("GPT2Config(n_layer=4)", "torch.bfloat16"),
    "ResNet": VISION.format("resnet50", None),
    "ViT with DDP": VISION.format("vit_b_32", "torch.float16") + REPLICATED,
}


def fit(project, source, *options, command=("train.py",)):
    project.write(START + textwrap.dedent(source))
    done = project.oomwise("fit", "--json", "--show-output", "--gpu=a100-80gb", *options, *command)
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout)
    return report | report["devices"]["0"] | {"notes": " ".join(report["notes"]), "output": done.stderr}


@pytest.mark.parametrize("name", JOBS)
def test_the_engines_agree(project, name):
    source, ranks = JOBS[name] + TRAIN, ["--gpus=4"] * ("with" in name)
    cuda, shapes = fit(project, source, *ranks), fit(project, source, "--engine=shapes", *ranks)

    assert (cuda["engine"], shapes["engine"]) == ("cuda", "shapes")
    for key in ("peak_allocated", "peak_reserved", "largest_batch"):
        assert shapes[key] == pytest.approx(cuda[key], rel=0.03 if key == "largest_batch" else 0.01), key


def test_the_rehearsal_allocates_as_the_script_does_alone(project):
    source = JOBS["ResNet"] + TRAIN + "print([torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()])"
    report, card = fit(project, source), [sys.executable, "-m", "oomwise.null_card"]

    alone = project.call([*card, sys.executable, "train.py"])
    assert [report["peak_allocated"], report["peak_reserved"]] == json.loads(alone.stdout)


def test_its_replay_gives_the_peaks_that_the_allocator_had_with_fsdp1s_streams(project):
    report = fit(
        project,
        f"""
from torch.distributed.fsdp import FullyShardedDataParallel, wrap
torch.distributed.init_process_group("nccl")
blocks = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(8)))
model, dtype = FullyShardedDataParallel(blocks, auto_wrap_policy=wrap.ModuleWrapPolicy([nn.Linear]), device_id=0), None
compute_loss = lambda: model(torch.ones(512, 4096).cuda()).sum()
{TRAIN}
print(json.dumps([torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]), flush=True)
""",
        "--gpus=16",
        "--steps=9",
    )

    assert [report["peak_allocated"], report["peak_reserved"]] == json.loads(report["output"].splitlines()[-1])
    assert report["roles"]["optimizer state"] == 2 * 8 * 64 * MIB // 16


def test_what_does_not_depend_on_weights_has_its_real_value(project):
    report = fit(
        project,
        """
        def values(device):
            lengths = torch.tensor([3, 900, 0, 41], device=device)
            mask = torch.arange(1024, device=device) < lengths[:, None]
            weights = torch.ones(64, 1024, device=device)
            weights[1:, ::2] = 0
            weights[:4][mask] += torch.arange(944, device=device)
            pieces = [weights.sum(), mask.nonzero()[-1], mask.T[2].cpu()]
            pieces += [lengths.unique(), torch.fft.fft(lengths).real, lengths.lgamma()]
            pieces += [F.logsigmoid(weights[0]), torch.isin(lengths, torch.arange(99, device=device))]
            return [piece.tolist() for piece in pieces] + [len(lengths.repeat_interleave(lengths))]
        assert values("cuda") == values("cpu")
        scores = nn.Linear(8, 8).cuda()(torch.ones(100, 8).cuda())
        picked = scores[:, 0].masked_scatter(torch.arange(100).cuda() < 7, scores[:7, 1])
        picked[torch.arange(100).cuda() % 2 == 0].sum().backward()
        assert len(scores[scores > 0]) == 800 and scores.argmax(1)[13].item() == 13 % 8
        if scores.mean() > 0:
            pass
        """,
    )

    assert f"{project.line_of('scores.mean')}: the script branches" in report["notes"]
    assert "assumed the largest size" in report["notes"] and project.line_of("weights.sum") not in report["notes"]


def test_recurrent_layers_triton_and_compiled_code_run(project):
    report = fit(
        project,
        """
        import triton, triton.language as tl
        @triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 256)], key=[])
        @triton.jit
        def double(source, target, BLOCK: tl.constexpr):
            tl.store(target + tl.arange(0, BLOCK), 2 * tl.load(source + tl.arange(0, BLOCK)))
        recurrent, head = nn.LSTM(64, 64).cuda(), nn.Linear(64, 4096).cuda()
        compiled = torch.compile(nn.Sequential(head, *(nn.Tanh() for _ in range(8))))
        optimizer = torch.optim.SGD([*recurrent.parameters(), *head.parameters()])
        while True:
            states = recurrent(torch.ones(512, 32, 64).cuda())[0]
            double[(1,)](states, torch.empty_like(states))
            compiled(states).sum().backward()
            optimizer.step()
        """,
    )

    # Run eagerly, each Tanh would keep 256 MiB.
    assert 256 * MIB < report["peak_allocated"] < 5 * 256 * MIB
    assert "cuDNN may keep more" in report["notes"] and report["batch_size"] == 32


@pytest.mark.parametrize(
    ("source", "note"),
    [("nn.Linear(9, 9)(torch.ones(9))", "never moves"), ("torch.ones(64).to('cuda:3')", "invalid device ordinal")],
)
def test_the_shapes_engine_takes_over_where_the_null_card_shows_nothing(project, source, note):
    report = fit(project, source)

    assert report["engine"] == "shapes" and note in report["notes"]


def test_accelerates_launcher_gives_the_count_and_the_settings(project):
    launch = ("--", sys.executable, "-m", "accelerate.commands.launch", "--num_processes=16", "--mixed_precision=bf16")
    report = fit(
        project,
        """
        from accelerate import Accelerator
        accelerator, model = Accelerator(), nn.Linear(64, 64)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        assert accelerator.mixed_precision == "bf16" and accelerator.gather(torch.tensor(3).cuda()).tolist() == [3] * 16
        accelerator.backward(model(torch.ones(4, 64).cuda()).sum())
        optimizer.step()
        """,
        command=(*launch, "train.py"),
    )

    assert (report["gpus"], report["engine"]) == (16, "cuda")


def test_sparse_gradients_and_a_sparse_matrix_are_counted_by_their_entries(project):
    report = fit(
        project,
        """
        table, layer = nn.Embedding(2**20, 64, sparse=True).cuda(), nn.Linear(64, 64).cuda()
        optimizer, edges = torch.optim.SparseAdam(table.parameters()), torch.randint(4096, (2, 50_000))
        adjacency = torch.sparse_coo_tensor(edges, torch.ones(50_000), (4096, 4096)).cuda().coalesce()
        for matrix in (adjacency, adjacency.to_sparse_csr(), adjacency):
            for _ in range(2):
                torch.sparse.mm(matrix, layer(table(torch.arange(4096).cuda()))).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
    )

    assert report["engine"] == "cuda" and report["is_whole"] and "sparse kernels" in report["unconfirmed"]
    assert 3 * 256 * MIB < report["peak_allocated"] < 3.3 * 256 * MIB


ARCHITECTURES = {(card.major, card.minor): card.name for card in CARDS if (card.major, card.minor) >= (7, 5)}
# A real GPU raises for these too.
NOT_FOR_CUDA = {"torch.ops.aten._scaled_dot_product_flash_attention_for_cpu", "sparse.mm reduce", "tensor_split"}


@pytest.mark.parametrize("card", ARCHITECTURES.values())
def test_pytorchs_own_samples_run_on_each_architecture(project, card):
    script = ROOT / "tests" / "support" / "fit_operator_samples.py"
    done = project.oomwise("fit", "--engine=cuda", "--time=900", "--show-output", f"--gpu={card}", script, 1, 1)

    assert done.returncode == 0, done.stderr[-3000:]
    outcome = json.loads(done.stderr.rpartition("OUTCOME")[2].splitlines()[0])
    assert outcome["counts"]["ran"] > 700 and set(outcome["failures"]) <= NOT_FOR_CUDA, outcome


def test_a_wrapper_that_overwrites_the_library_path_still_gets_the_null_card(project):
    command = ("--", "env", "LD_LIBRARY_PATH=/nowhere", sys.executable, "train.py")

    assert fit(project, "nn.Linear(8, 8).cuda()(torch.ones(8).cuda())", command=command)["engine"] == "cuda"


def test_with_no_compiler_the_reason_is_given_and_a_recurrent_layer_cannot_be_told(project, tmp_path):
    project.write(START + "nn.LSTM(8, 8).cuda()(torch.ones(4, 8).cuda())")
    done = project.oomwise("fit", "train.py", env={"CC": "no-such-cc", "XDG_CACHE_HOME": str(tmp_path / "cache")})

    assert done.returncode == 2 and "no-such-cc" in done.stderr and "cannot tell" in done.stderr


def test_a_sharded_weight_is_initialised_at_random_and_cudnns_attention_has_its_sum(project):
    source = """
        from torch.distributed.fsdp import fully_shard
        torch.distributed.init_process_group("nccl")
        nn.init.normal_(fully_shard(nn.Linear(64, 64, device="meta")).to_empty(device="cuda").weight)
        parts = [torch.empty(4, 32, 8192, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.CUDNN_ATTENTION):
            (output := F.scaled_dot_product_attention(*parts)).backward(torch.empty_like(output))
    """
    report = fit(project, source, "--gpus=8", "--gpu=h100")

    assert report["engine"] == "cuda" and report["peak_allocated"] >= (8 * 256 + 512) * MIB
