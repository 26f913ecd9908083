"""Real projects, installed from their packages and started as their docs say, each get an answer from `fit`.

diffusers, timm, PyG and Lightning ship no command that trains, so scripts/ has one for each, in the usual form.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from inputs import text, write_images, write_json, write_language_model, write_rows, write_tokenizer

SCRIPTS = Path(__file__).with_name("scripts")
PATH = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]), "YOLO_OFFLINE": "true"}
TRL = "--model_name_or_path base --dataset_name data --output_dir out --report_to none --per_device_train_batch_size 4"


def fit(project, command, *options, program, batch=None):
    shutil.copytree(SCRIPTS, project.folder, dirs_exist_ok=True)
    words = ["fit", "--json", "--show-output", "--gpu=h100-80gb", "--time=100", *options, "--", *command.split()]
    done = project.oomwise(*words, env=PATH, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    report = json.loads(done.stdout)
    print(report["outcome"], *report["notes"], sep="\n")
    device = report["devices"]["0"]
    assert report["engine"] == "cuda" and report["outcome"].startswith(program), done.stderr[-6000:]
    assert report["is_whole"], done.stderr[-6000:]
    assert device["batch_size"] == batch
    return report | device


@pytest.mark.parametrize(
    "options", ["", "--use_peft --load_in_4bit --lora_target_modules all-linear"], ids=["sft", "qlora"]
)
def test_trl_sft(project, options):
    write_language_model(project.folder / "base")
    write_rows(project.folder / "data/train.jsonl", lambda rng: {"text": text(rng, 900)})

    report = fit(project, f"trl sft {TRL} {options}", program="sft.py", batch=4)

    assert report["input_shape"][1] > 890 and report["resumed_reserved"]


def test_trl_dpo(project):
    write_language_model(project.folder / "base")
    columns = ("prompt", "chosen", "rejected")
    write_rows(project.folder / "data/train.jsonl", lambda rng: {name: f" {text(rng, 200)}" for name in columns})

    fit(project, f"trl dpo {TRL}", program="dpo.py", batch=4)


def test_trl_grpo(project):
    write_language_model(project.folder / "base")
    write_rows(project.folder / "data/train.jsonl", lambda rng: {"prompt": text(rng, 100)})

    fit(project, f"trl grpo {TRL} --num_generations 4 --reward_funcs rewards.by_length", program="grpo.py", batch=4)


def test_diffusers(project):
    blocks = {"block_out_channels": [64, 128], "layers_per_block": 1}
    down, up = ["DownBlock2D", "AttnDownBlock2D"], ["AttnUpBlock2D", "UpBlock2D"]
    unet = {"sample_size": 64, "in_channels": 4, "out_channels": 4, "down_block_types": down, "up_block_types": up}
    write_json(project.folder / "base/unet/config.json", blocks | unet)
    write_json(project.folder / "base/vae/config.json", {})

    report = fit(project, "accelerate launch --mixed_precision bf16 diffusion.py", program="diffusion.py", batch=8)

    assert report["unreached"] == [] and report["peak_phase"] == "evaluation"


def test_timm(project):
    for name in ("train/cat", "train/dog", "validation/cat", "validation/dog"):
        write_images(project.folder / "data" / name, 200)

    fit(project, "python classify.py", program="classify.py", batch=32)


def test_ultralytics(project):
    write_images(project.folder / "data/images/all", 320)
    (labels := project.folder / "data/labels/all").mkdir(parents=True)
    for number in range(320):
        (labels / f"{number}.txt").write_text("0 0.5 0.5 0.2 0.3\n")
    write_json(
        project.folder / "data.yaml", {"path": "data", "train": "images/all", "val": "images/all", "names": ["cat"]}
    )

    fit(
        project,
        "yolo train model=yolo11n.yaml data=data.yaml batch=16 imgsz=320 amp=False plots=False",
        "--time=240",  # it is near the default, and a slow machine must not fail the test
        program="yolo",
        batch=16,
    )


def test_torchtitan_with_tensor_parallelism(project):
    write_tokenizer(project.folder / "tests/assets/tokenizer")
    write_rows(project.folder / "tests/assets/c4_test/data.json", lambda rng: {"text": text(rng, 900)})
    command = "torchrun --nproc_per_node 8 -m torchtitan.train --module llama3 --config llama3_debugmodel"
    command += " --parallelism.tensor_parallel_degree 2 --training.steps 10000"

    assert fit(project, command, program="torchtitan.train", batch=8)["gpus"] == 8


def test_litgpt(project):
    write_tokenizer(base := project.folder / "base")
    write_json(
        base / "model_config.yaml", {"name": "small", "n_layer": 2, "n_embd": 512, "n_head": 8, "block_size": 1024}
    )
    make = "import litgpt, torch; config = litgpt.Config.from_file('base/model_config.yaml'); "
    project.call([sys.executable, "-c", make + "torch.save(litgpt.GPT(config).state_dict(), 'base/lit_model.pth')"])
    write_rows(project.folder / "data.jsonl", lambda rng: {"instruction": text(rng, 99), "output": text(rng, 500)})
    command = "litgpt finetune_lora base --data JSON --data.json_path data.jsonl --data.val_split_fraction 0.1"

    fit(project, f"{command} --train.micro_batch_size 2", program="litgpt", batch=2)


@pytest.mark.parametrize(("kind", "batch"), [("whole", None), ("batches", 64)])
def test_pyg(project, kind, batch):
    fit(project, f"python graphs.py {kind}", program="graphs.py", batch=batch)


def test_lightning_with_hydra_and_torchmetrics(project):
    report = fit(project, "python lightning_app.py batch_size=48", program="lightning_app.py", batch=48)

    assert report["peak_phase"] == "evaluation" and report["resumed_reserved"]
