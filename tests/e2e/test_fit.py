"""`oomwise fit` on real scripts."""

import json
import os
import sqlite3
import sys
import textwrap

import pytest
import torch
from harness import MIB, OOMWISE

from oomwise import OomwiseError
from oomwise.diagnose.fixes import render
from oomwise.diagnose.remedies import TrainingSetup, shrink_roles
from oomwise.evidence.cards import find_card
from oomwise.simulate.fit.shapes_engine.workspaces import reduction_bytes
from oomwise.supervise.trial_run import guard_warnings

pytestmark = pytest.mark.needs(torch="2.7")

GIB = 1024 * MIB
CUBLAS_BYTES = 8_519_680
START = "import sys, torch\nfrom torch import nn\n"


def fit(project, source, *options, arguments=(), expect=0):
    project.write(START + textwrap.dedent(source))
    done = project.oomwise("fit", "--json", *options, "train.py", *arguments)
    assert done.returncode == expect, done.stderr
    if expect == 2:
        *warning, line = done.stderr.splitlines()
        assert warning == [f"oomwise: {one}" for one in guard_warnings(False)]
        assert line == f"oomwise: {json.loads(done.stdout)['error']}"
        return line
    report = json.loads(done.stdout)
    return report | report["devices"]["0"] | {"notes": " ".join(report["notes"])}


def printed_by(project, source):
    """What a script prints to standard error in its rehearsal."""
    project.write(START + textwrap.dedent(source))
    done = project.oomwise("fit", "--show-output", "train.py")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stderr.splitlines()[-1])


ROUTED = """
gate, expert = nn.Linear(64, 1).cuda(), nn.Linear(64, 999).cuda()
optimizer, rows = torch.optim.SGD([*gate.parameters(), *expert.parameters()]), torch.ones(99, 64).cuda()
score = gate(rows)
(expert(rows) if (score > 0).any() else score).sum().backward()
optimizer.step()
"""
LARGE = """
model = nn.Sequential(*(nn.Sequential(nn.Linear(8192, 8192), nn.GELU()) for _ in range(16))).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(10_000):
    loss = model(torch.randn(int(sys.argv[1]), 64, 8192, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"{loss.item():.3f}")
    if 2 * loss.item() < 0.1:
        break
"""


def test_a_model_of_a_billion_weights_is_judged_in_little_ram_and_its_largest_batch_holds(project):
    project.write(START + LARGE)
    measure = "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); print(resource.getrusage(-1).ru_maxrss)"
    done = project.call([sys.executable, "-c", measure, *OOMWISE, "fit", "--gpu", "a100-40gb", "train.py", 8])
    *verdict, peak_kib = done.stdout.splitlines()
    text = " ".join(" ".join(verdict).split())
    assert text.startswith("oomwise: fits.") and int(peak_kib) < 2**20
    assert "optimizer state 8 GiB, parameters 4 GiB, gradients 4 GiB, optimizer temporaries 4 GiB" in text
    assert "in the optimizer step" in text and f"{project.line_of('< 0.1')}: the script branches" in text
    largest = int(text.partition("fits is about ")[2].split()[0].rstrip(","))

    assert not fit(project, LARGE, "--gpu", "a100-40gb", arguments=[largest])["out_of_memory"]
    too_large = fit(project, LARGE, "--gpu", "a100-40gb", arguments=[largest * 103 // 100], expect=1)
    assert too_large["findings"][0]["where"] == "simulated" and next(iter(too_large["modules"])).startswith("*.* ")


def test_it_keeps_what_cuda_keeps_and_not_what_the_cpu_would(project):
    kept = printed_by(
        project,
        """
        import json
        from torch.nn import functional as F
        from torch.utils.checkpoint import checkpoint
        x = torch.empty(4, 4, 1024, 64, device="cuda", requires_grad=True)  # 4 MiB
        half, layer, kept = x.detach().bfloat16().requires_grad_(), nn.Linear(64, 64).cuda(), {}
        layer(x)
        def keeps(name, compute, dtype=None):
            before = torch.cuda.memory_allocated()
            with torch.autocast("cuda", dtype, enabled=bool(dtype)):
                result = compute()
            kept[name] = round((torch.cuda.memory_allocated() - before) / 2**20), str(result.dtype)
            torch.cuda.empty_cache()
        keeps("dropout", lambda: F.dropout(x, 0.1))
        keeps("efficient", lambda: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1))
        keeps("flash", lambda: F.scaled_dot_product_attention(half, half, half, is_causal=True))
        keeps("math", lambda: F.scaled_dot_product_attention(*[x[0]] * 3))
        keeps("softmax", lambda: half.softmax(-1), torch.bfloat16)
        keeps("norm", lambda: F.layer_norm(half, [64]), torch.bfloat16)
        keeps("pool", lambda: F.adaptive_avg_pool3d(half[None], (4, 1024, 64)), torch.bfloat16)
        keeps("linear", lambda: layer(x), torch.float16)
        keeps("checkpoint", lambda: checkpoint(lambda y: y.sin().sin().sin(), x, use_reentrant=False))
        print(json.dumps(kept), file=sys.stderr)
        """,
    )

    assert kept == {
        "dropout": [5, "torch.float32"],
        "efficient": [4, "torch.float32"],
        "flash": [2, "torch.bfloat16"],
        "math": [16 + 3, "torch.float32"],
        "softmax": [4, "torch.float32"],
        "norm": [8, "torch.float32"],
        "pool": [2, "torch.bfloat16"],
        "linear": [4, "torch.float16"],
        "checkpoint": [4, "torch.float32"],
    }


@pytest.mark.variant
def test_an_optimizer_that_runs_the_passes_in_a_closure_still_has_its_phase(project):
    report = fit(
        project,
        """
        model = nn.Linear(4096, 4096, bias=False).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            optimizer.step(lambda: model(torch.ones(4096).cuda()).sum().backward())
            optimizer.zero_grad()
        """,
    )

    assert (report["peak_phase"], report["roles"]["optimizer temporaries"]) == ("optimizer", 64 * MIB)


@pytest.mark.variant
def test_a_script_with_no_optimizer_and_no_cuda_is_judged_on_its_peak(project):
    report = fit(project, "with torch.no_grad():\n    nn.Linear(4096, 4096, bias=False)(torch.ones(1024, 4096))")

    assert report["peak_allocated"] == (64 + 16 + 16) * MIB + CUBLAS_BYTES
    assert "no optimizer step" in report["notes"] and "never moves its model" in report["notes"]
    assert (report["out_of_memory"], report["capacity"], report["peak_phase"]) == (False, None, "evaluation")


@pytest.mark.parametrize(("shuffle", "tokens"), [(True, 900 + 800 + 2 * 20), (False, 900 + 3 * 20)])
@pytest.mark.variant(after=1)
def test_it_judges_the_longest_batch_that_the_loader_can_make(project, shuffle, tokens):
    report = fit(
        project,
        f"""
        data = [torch.ones({{701: 900, 77: 800}}.get(index, 20), dtype=torch.long) for index in range(1000)]
        loader = torch.utils.data.DataLoader(data, 4, {shuffle}, collate_fn=torch.cat, num_workers=2, pin_memory=True)
        model = nn.Embedding(9, 512).to("cuda:0")
        optimizer = torch.optim.SGD(model.parameters())
        with torch.no_grad():
            for batch in torch.utils.data.DataLoader(data, 200, collate_fn=torch.cat):
                model(batch.cuda(non_blocking=True))
        for batch in loader:
            model(batch.cuda()).sum().backward()
            optimizer.step()
        """,
        *(["--gpu=513MiB"] if shuffle else []),
        expect=int(shuffle),
    )

    assert (report["input_shape"], report["batch_size"]) == ([tokens], 4)
    assert ("Lengths vary" in report["notes"]) == report["out_of_memory"]
    assert "longer batch" not in report["notes"] and "could not look" not in report["notes"]


def test_a_pass_that_keeps_its_outputs_is_followed_to_its_end_and_every_guess_is_named(project):
    report = fit(
        project,
        """
        model = nn.Linear(8, 1024, bias=False).cuda()
        with torch.no_grad():
            loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(256 * 300, 8)), 256)
            kept = [model(rows.type(torch.cuda.FloatTensor)) for (rows,) in loader]
        rows = int(kept[0].mean().item() * 5)
        torch.distributions.Normal(kept[0], 1.0)
        is_large = max(kept[0][0].tolist()) > 3
        torch.ones(1).to("cuda:0").cpu().to("cuda:1")
        """,
        "--gpu=t4",
    )

    assert report["roles"]["activations"] >= 300 * MIB and "several GPUs" in report["notes"]
    assert report["largest_batch"] is None
    assert all(project.line_of(text) in report["notes"] for text in ("rows = int", "is_large"))


def test_no_file_of_the_users_is_changed_and_none_is_left(project):
    (project.folder / "out").mkdir()
    for name in (
        "model.pt",
        "model.safetensors",
        "log.txt",
        "out/old.pt",
        "array.npy",
        "last.pt",
        "gone.txt",
        "jit.pt",
    ):
        (project.folder / name).write_text("precious")
    sqlite3.connect(project.folder / "study.db").executescript("create table trials (loss)").connection.close()
    source = """
        import json, os, pathlib, shutil, sqlite3, numpy, safetensors.torch
        model = nn.Linear(4096, 4096).cuda()
        torch.save(model.state_dict(), "model.pt")
        safetensors.torch.save_file(model.state_dict(), "model.safetensors")
        torch.jit.script(nn.Linear(2, 2)).save("jit.pt")
        torch.save(torch.cuda.random.get_rng_state(), "models--state.pt")
        numpy.save("array.npy", model.bias.detach().cpu().numpy())
        with open("log.txt", "a") as log:
            log.write(" and more")
        shutil.rmtree("out")
        os.makedirs("out/new")
        torch.save(model, "out/new/part.pt")
        os.replace("out/new/part.pt", "last.pt")
        os.system("rm gone.txt")
        pathlib.Path("fresh.txt").write_text("stand-in")
        with sqlite3.connect("study.db") as study:
            study.execute("insert into trials values (1)")
        model.load_state_dict(torch.load("model.pt", map_location="cuda"))
        model.load_state_dict(safetensors.torch.load_file("model.safetensors"))
        print(json.dumps(open("log.txt").read()), file=sys.stderr)
    """
    project.write(START + textwrap.dedent(source))

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in project.folder.rglob("*")}

    before = contents()
    assert printed_by(project, source) == "precious and more"
    assert contents() == before


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("nn.Linear(2, 2).cuda()(torch.ones(3, 5).cuda())", "train.py failed: train.py:3 raised RuntimeError"),
        ("nn.LSTM(8, 8).cuda()(torch.ones(3, 8).cuda())", "cannot tell: train.py:3 uses cuDNN's lstm"),
        ("nn.Embedding(9, 99, sparse=True).cuda()(torch.ones(2).long().cuda()).sum().backward()", "cannot tell"),
        (ROUTED, "cannot tell: train.py:7 branches on values"),
        ("sys.exit('no --data given')", "exit code 1 (no --data given)"),
    ],
)
@pytest.mark.variant(after=2)
def test_what_it_cannot_judge_gets_one_line(project, source, problem):
    assert problem in fit(project, source, expect=2)


QLORA = """

import transformers as hf
from datasets import Dataset
from peft import LoraConfig, prepare_model_for_kbit_training
from tokenizers import Tokenizer, models, pre_tokenizers
from trl import SFTConfig, SFTTrainer

backend = Tokenizer(models.WordLevel({"pad": 0, "end": 1, "word": 2}, unk_token="pad"))
backend.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="pad", eos_token="end")
hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=2)).bfloat16().save_pretrained("base")

quantised = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
model = hf.AutoModelForCausalLM.from_pretrained("base", quantization_config=quantised, device_map="auto")
data = Dataset.from_dict({"text": ["word " * (700 if index == 333 else 30) for index in range(400)]})
options = SFTConfig("out", per_device_train_batch_size=2, bf16=True, optim="paged_adamw_8bit", report_to="none")
adapters = LoraConfig(r=64, target_modules=["q_proj", "v_proj"])
model = prepare_model_for_kbit_training(model)
SFTTrainer(model, options, train_dataset=data, processing_class=tokenizer, peft_config=adapters).train()
"""


@pytest.mark.variant
def test_qlora_with_trl_has_4_bit_weights_upcast_embeddings_and_8_bit_state(project):
    report = fit(project, QLORA, "--gpu", "rtx-4090")

    layers, embeddings, adapters = 2 * (4 * 4096**2 + 3 * 4096 * 11008), 2 * 32000 * 4096, 2 * 2 * 2 * 64 * 4096
    assert report["roles"]["parameters"] == pytest.approx(layers / 2 + embeddings * 4 + adapters * 2, rel=0.01)
    assert report["roles"]["optimizer state"] == pytest.approx(adapters * 2, rel=0.05)
    assert report["input_shape"] == [2, 701] and "bitsandbytes kernels" in report["unconfirmed"]
    assert "Unconfirmed" in report["notes"] and os.listdir(project.folder) == ["train.py"]


def test_a_reduction_takes_the_buffer_that_a_real_trace_shows():
    rows = torch.empty(10, 200, 512, device="meta")

    assert reduction_bytes(rows, [0, 1], find_card("rtx-3090")) == 8 * MIB
    assert reduction_bytes(rows, [-1], find_card("rtx-3090")) == 0


def test_cards_go_by_size_or_by_name():
    assert [find_card(text).name for text in ("24GiB", "NVIDIA H100", "4090", "A100 80GB")] == [
        "24GiB",
        "h100-80gb",
        "rtx-4090",
        "a100-80gb",
    ]
    with pytest.raises(OomwiseError, match=r"one of a100-40gb, a100-80gb$"):
        find_card("a100")


def test_a_short_number_is_no_size_of_a_card():
    assert [find_card(text).total_memory for text in ("12 GB", "12g", "25769803776")] == [12e9, 12 * 2**30, 24 * 2**30]
    for text in ("4070", "4070 Ti", "24"):
        with pytest.raises(OomwiseError, match="give a size such as 24GiB"):
            find_card(text)


def test_remedies_leave_out_what_is_already_on_or_would_not_help():
    roles = {"activations": 9 * GIB, "optimizer state": 4 * GIB, "parameters": MIB}

    plain = render(shrink_roles(roles, TrainingSetup(32, False, False, "AdamW")))
    frugal = render(shrink_roles(roles, TrainingSetup(1, True, True, "AdamW8bit")))

    assert all(word in plain for word in ("batch of 32", "checkpoint", "autocast", "8bit"))
    assert "Weights" not in plain and frugal.startswith("# The usual savings")
