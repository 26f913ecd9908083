"""Checkpoints are streamed into place, and saved so that the last one is never lost."""

import argparse
import copy
import json
import random
import sys
import zipfile

import pytest
import safetensors.torch
import torch
from guard_harness import Language, language_batch
from harness import MIB, can_unshare, with_small_disk
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from two_ranks import on_two_ranks

import oomwise
from oomwise.cures.checkpoints import lazy_tensors


def training(seed=0):
    model = Language(dropout=0.2)
    torch.manual_seed(seed)
    model.head = nn.Linear(8, 13, bias=False)
    model.head.weight = model.embed.weight
    nn.init.normal_(model.embed.weight)
    optimizer = torch.optim.AdamW(model.parameters())
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
        "generator": torch.default_generator,
    }


def train(objects, steps):
    model, optimizer, scheduler, scaler, _ = objects.values()
    for step in steps:
        optimizer.zero_grad()
        scaler.scale(model.loss(language_batch(seed=step))).backward()
        scaler.step(optimizer), scaler.update(), scheduler.step()
    return objects


def assert_same(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_resumed_run_is_bit_identical_even_after_saving_over_its_file(tmp_path):
    path, unbroken = tmp_path / "new" / "last.pt", train(training(), range(6))
    oomwise.save_checkpoint(path, **train(training(), range(3)), step=3, best=torch.ones(2))

    resumed = training(seed=1)
    rest = oomwise.load_checkpoint(path, **resumed)
    oomwise.save_checkpoint(path, step=0)
    train(resumed, range(rest["step"], 6))

    assert_same(resumed["model"], unbroken["model"])
    assert resumed["scaler"].state_dict() == unbroken["scaler"].state_dict()
    assert rest.keys() == {"step", "best"} and rest["best"].tolist() == [1, 1]
    assert torch.load(path) == {"step": 0} and [file.name for file in path.parent.iterdir()] == ["last.pt"]


def saved_on_cuda(state, path):
    torch.save(state, plain := path.with_suffix(".plain"))
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0"))
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(path, weights_only=False)


def without_ties(state):
    return {name: tensor for name, tensor in state.items() if name != "head.weight"}


def in_shards(state, path):
    path.mkdir()
    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(without_ties(state))}
    for shard in set(shards.values()):
        safetensors.torch.save_file({name: state[name] for name in shards if shards[name] == shard}, path / shard)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def renamed(rename):
    return lambda state, path: torch.save({"model": {rename(name): one for name, one in state.items()}}, path)


WRITERS = {
    "flat": torch.save,
    "legacy": lambda state, path: torch.save({"model": state}, path, _use_new_zipfile_serialization=False),
    "transposed": lambda state, path: torch.save({name: one.t().contiguous().t() for name, one in state.items()}, path),
    "bfloat16": lambda state, path: torch.save({name: one.bfloat16() for name, one in state.items()}, path),
    "parameters": lambda state, path: torch.save({name: nn.Parameter(one) for name, one in state.items()}, path),
    "DDP and compiled": renamed(lambda name: f"module._orig_mod.{name}"),
    "compiled blocks": renamed(lambda name: name.replace("blocks.0", "blocks.0._orig_mod")),
    "safetensors": lambda state, path: safetensors.torch.save_file(without_ties(state), path),
    "sharded": in_shards,
    **({} if torch.cuda.is_available() else {"cuda:0": saved_on_cuda}),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", WRITERS)
def test_it_reads_what_people_have(tmp_path, name):
    expected, model = training()["model"].bfloat16().float(), training(seed=1)["model"]
    WRITERS[name](expected.state_dict(), tmp_path / "file")

    assert oomwise.load_checkpoint(tmp_path / "file", model=model) == {}

    assert_same(model, expected)
    assert model.head.weight is model.embed.weight


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.integers(0, 10**6), st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.complex64]), st.booleans()
)
def test_any_view_comes_back_whatever_the_chunk(tmp_path, monkeypatch, seed, dtype, is_zip):
    generator = random.Random(seed)
    monkeypatch.setattr(lazy_tensors, "_CHUNK_BYTES", generator.choice([8, 100, MIB]))
    base = (torch.randn(5, 6, 7) * 50).to(dtype)
    cuts = tuple(slice(generator.randrange(6), None, generator.randint(1, 3)) for _ in range(3))
    view = base[cuts].permute(generator.sample(range(3), 3))[None].expand(2, -1, -1, -1).conj()
    torch.save({"taken": view, "rest": [base, view]}, tmp_path / "file", _use_new_zipfile_serialization=is_zip)
    target = torch.empty(view.shape, dtype=dtype)

    whole, part = oomwise.load_checkpoint(tmp_path / "file", taken=target)["rest"]

    assert torch.equal(target, view) and torch.equal(part, view) and torch.equal(whole, base)
    assert part.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["flat", "legacy", "safetensors"]), st.floats(0, 0.97))
def test_a_file_cut_anywhere_changes_nothing(tmp_path, name, share):
    path, model = tmp_path / "file", training(seed=1)["model"]
    WRITERS[name](training()["model"].state_dict(), path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])

    with pytest.raises(oomwise.OomwiseError, match=r"^[^\n]*is damaged[^\n]*$"):
        oomwise.load_checkpoint(path, model=model)

    assert_same(model, training(seed=1)["model"])


def wider(objects):
    objects["model"].blocks[0][3].bias = nn.Parameter(torch.zeros(9))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (wider, r"has blocks.0.3.bias as 8, but the model has it as 9"),
        (lambda objects: objects["model"].add_module("extra", nn.Linear(1, 1)), "lacks extra.weight, extra.bias"),
        (lambda objects: objects["model"].blocks.pop(0), "has blocks.0.0.weight.*which the model does not"),
        (lambda objects: objects.update(optimizer=torch.optim.SGD(objects["model"].parameters())), "another kind"),
        (lambda objects: objects["optimizer"].param_groups[0]["params"].reverse(), "has exp_avg of 13 × 8"),
        (lambda objects: objects["optimizer"].param_groups[0]["params"].pop(), r"groups of \[5\] parameters"),
        (lambda objects: objects.update(critic_optimizer=objects["optimizer"]), "has no 'critic_optimizer'"),
        (lambda objects: objects.update(step=0), "take the entry from the returned dict"),
    ],
)
def test_a_mismatch_is_named_before_anything_changes(tmp_path, change, message):
    oomwise.save_checkpoint(tmp_path / "file", **train(training(), range(2)), step=2)
    objects = training(seed=1)
    change(objects)
    before = copy.deepcopy(objects["model"])

    with pytest.raises(oomwise.OomwiseError, match=message):
        oomwise.load_checkpoint(tmp_path / "file", **objects)

    assert_same(objects["model"], before)
    assert not objects["optimizer"].state and objects["scheduler"].last_epoch == 0


def test_optimizer_state_that_nobody_takes_is_a_warning(tmp_path):
    oomwise.save_checkpoint(tmp_path / "file", **train(training(), range(1)))

    with pytest.warns(UserWarning, match="optimizer state in .* was not loaded.*pass optimizer="):
        rest = oomwise.load_checkpoint(tmp_path / "file", model=training()["model"])

    assert rest["optimizer"]["state"][0]["exp_avg"].any()


@pytest.mark.parametrize(("key", "nest"), [("ema", lambda state: {"ema": state, "step": 3}), ("model", dict)])
def test_weights_that_nobody_takes_are_a_warning(tmp_path, key, nest):
    torch.save(nest(nn.Linear(2, 2).state_dict()), tmp_path / "file")

    with pytest.warns(UserWarning, match=f"nothing took the weights in .*pass {key}="):
        oomwise.load_checkpoint(tmp_path / "file")


@pytest.mark.parametrize("has_own_loading", [False, True])
def test_an_empty_tensor_is_refused_before_any_weight_changes(tmp_path, has_own_loading):
    model = nn.Linear(2, 2)
    if has_own_loading:
        model._register_load_state_dict_pre_hook(lambda *_: None)
    before = model.weight.clone()
    torch.save({"weight": torch.zeros(2, 2), "bias": torch.empty(0)}, tmp_path / "file")

    with pytest.raises(oomwise.OomwiseError, match=r"has bias as 0, .* Nothing was changed"):
        oomwise.load_checkpoint(tmp_path / "file", model=model)

    assert torch.equal(model.weight, before)


@pytest.mark.needs(torch="2.6")
def test_code_in_a_file_runs_only_when_asked(tmp_path):
    path, model = tmp_path / "file", training()["model"]
    with pytest.warns(UserWarning, match="argparse.Namespace"):
        oomwise.save_checkpoint(path, model=model, options=argparse.Namespace(scale=model.embed.weight.detach()))

    with pytest.raises(oomwise.OomwiseError, match=r"argparse.Namespace.*'weights_only': False"):
        oomwise.load_checkpoint(path, model=model)
    rest = oomwise.load_checkpoint(path, {"weights_only": False}, model=training(seed=1)["model"])
    assert torch.equal(rest["options"].scale, model.embed.weight)
    with pytest.raises(FileNotFoundError):
        oomwise.load_checkpoint(tmp_path / "none", model=model)
    with pytest.raises(oomwise.OomwiseError, match="no option model"):
        oomwise.load_checkpoint(path, {"model": model})


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_are_read_whole_and_it_says_so(tmp_path):
    oomwise.save_checkpoint(
        tmp_path / "file", model=(saved := nn.LazyLinear(2), saved(torch.ones(3)))[0], graph=torch.eye(2).to_sparse()
    )

    with pytest.warns(UserWarning, match="was read whole"):
        rest = oomwise.load_checkpoint(tmp_path / "file", model=(model := nn.LazyLinear(2)))

    assert_same(model, saved)
    assert rest["graph"].to_dense().trace() == 2


def test_an_optimizers_loading_hook_sees_the_state_as_it_was_saved(tmp_path):
    weight, seen = torch.zeros(2, dtype=torch.bfloat16, requires_grad=True), []
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)
    optimizer.state[weight]["momentum_buffer"] = precise = torch.tensor([1.001, 2.001])
    oomwise.save_checkpoint(tmp_path / "last.pt", optimizer=optimizer)
    optimizer.register_load_state_dict_pre_hook(lambda _, state: seen.append(state["state"][0]["momentum_buffer"]))

    oomwise.load_checkpoint(tmp_path / "last.pt", optimizer=optimizer)

    torch.testing.assert_close(seen, [precise], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_trainers_folder_and_a_protected_trainers_resume(tmp_path, has_adapter, capfd):
    import peft
    import protected_runs
    import transformers

    def trainer(seed):
        transformers.set_seed(0)
        model = transformers.BertForSequenceClassification(protected_runs.bert_config())
        rows = [{"input_ids": torch.randint(3, 9, (8,)), "labels": row % 2} for row in range(32)]
        transformers.set_seed(seed)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")) if has_adapter else model
        changes = {
            "output_dir": tmp_path,
            "save_strategy": "steps",
            "save_steps": 2,
            "max_steps": 4,
            "optim": "adamw_torch",
        }
        return transformers.Trainer(
            model, transformers.TrainingArguments(**protected_runs.ARGUMENTS | changes), None, rows
        )

    (unbroken := trainer(0)).train()
    fresh = trainer(1)
    rest = oomwise.load_checkpoint(tmp_path / "checkpoint-4", model=fresh.model, optimizer=fresh.create_optimizer())
    (resumed := oomwise.protect(trainer(1))).train(str(tmp_path / "checkpoint-2"))

    for other in (fresh, resumed):
        assert_same(other.model, unbroken.model)
        torch.testing.assert_close(
            other.optimizer.state_dict()["state"], unbroken.optimizer.state_dict()["state"], rtol=0, atol=0
        )
    assert rest["trainer_state"]["global_step"] == 4 and rest["scheduler"]["last_epoch"] == 4
    said = capfd.readouterr().err
    assert "streamed the optimizer's state" in said and (has_adapter or "streamed the weights" in said)


def test_weights_that_transformers_renames_as_it_saves(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    saved, model = (
        transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(vocab_size=9, **sizes)) for _ in range(2)
    )
    saved.save_pretrained(tmp_path)

    oomwise.load_checkpoint(tmp_path, model=model)

    assert_same(model, saved)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.needs(torch="2.5")
def test_loading_hooks_run_and_what_no_module_loads_is_an_error(tmp_path):
    old, model = nn.utils.weight_norm(nn.Linear(2, 2)), nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    generators = [torch.Generator().manual_seed(seed) for seed in (1, 2)]
    oomwise.save_checkpoint(tmp_path / "file", nets={"only": old}, generators=generators[:1])

    oomwise.load_checkpoint(tmp_path / "file", nets={"only": model}, generators=generators[1:])

    assert torch.equal(model.weight, old.weight) and generators[1].initial_seed() == 1
    model = nn.Linear(2, 2)
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(scale=torch.ones(1)))
    oomwise.save_checkpoint(tmp_path / "file", model=model)
    with pytest.raises(oomwise.OomwiseError, match="did not load scale"):
        oomwise.load_checkpoint(tmp_path / "file", model=model)


def test_the_simulated_gpu_never_holds_a_second_copy(tmp_path):
    def trained():
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6))).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(1, 1024, device="cuda")).sum().backward()
        optimizer.step()
        return {"model": model, "optimizer": optimizer}

    with oomwise.simulated_gpu("1GiB"):
        oomwise.save_checkpoint(tmp_path / "file", **(saved := trained()))
        objects = trained()
        before_bytes = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        oomwise.load_checkpoint(tmp_path / "file", **objects)

        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated() == before_bytes
        assert all(state["exp_avg"].is_cuda for state in objects["optimizer"].state.values())
    assert_same(objects["model"], saved["model"])


SAVING = """
import os, sys, torch, oomwise
class Fatal:
    def __reduce__(self):
        os.kill(os.getpid(), 9)
oomwise.save_checkpoint("disk/last.pt", step=int(sys.argv[1]))
"""


def test_a_kill_while_saving_leaves_the_last_checkpoint_and_no_lasting_litter(project):
    script = project.write(SAVING + 'oomwise.save_checkpoint("disk/last.pt", step=2, weights=torch.ones(9), x=Fatal())')
    folder = project.folder / "disk"

    assert project.call([sys.executable, script, 1]).returncode == -9

    assert torch.load(folder / "last.pt") == {"step": 1} and len(list(folder.iterdir())) == 2
    oomwise.save_checkpoint(folder / "last.pt", step=3)
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("how", ["a limit on file size", pytest.param("a full disk")])
@pytest.mark.variant(after=1)
def test_a_failed_write_leaves_the_last_checkpoint(project, how):
    is_disk = how == "a full disk"
    if is_disk and not can_unshare():
        pytest.skip("needs a mount namespace")
    (project.folder / "disk").mkdir()
    limit = "" if is_disk else "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))"
    script = project.write(f"""{SAVING}{limit}
try:
    oomwise.save_checkpoint("disk/last.pt", weights=torch.ones(2**20))
except OSError as error:
    print(error, torch.load("disk/last.pt"), os.listdir("disk"))
""")

    done = project.call([*(with_small_disk("disk", "1m") if is_disk else []), sys.executable, script, 1])

    assert "previous checkpoint is intact: free space, or save elsewhere {'step': 1} ['last.pt']" in done.stdout, (
        done.stderr
    )


@pytest.mark.variant
def test_sharded_state_goes_through_torchs_own_folder(project):
    reports = on_two_ranks(
        project,
        """
from torch.distributed.fsdp import fully_shard
def training(seed):
    torch.manual_seed(seed)
    model = fully_shard(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    return dict(model=model, optimizer=optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
def train(objects, steps):
    model, optimizer, scheduler = objects.values()
    for step in steps:
        optimizer.zero_grad()
        model(torch.full((2, 8), step + rank + 1.0)).square().mean().backward()
        optimizer.step(), scheduler.step()
    return model[0].weight.full_tensor().tolist()
expected, broken, resumed = train(training(0), range(4)), training(0), training(1)
for step in range(2):
    train(broken, [step])
    oomwise.save_checkpoint("last", **broken, step=step + 1, notes=dict(best=torch.ones(2)))
rest = oomwise.load_checkpoint("last", **resumed)
report(same=train(resumed, range(rest["step"], 4)) == expected, best=rest["notes"]["best"].tolist())
""",
    )

    assert reports == [{"same": True, "best": [1, 1]}] * 2
    assert (project.folder / "last" / ".metadata").exists() and not list(project.folder.glob(".last*"))
