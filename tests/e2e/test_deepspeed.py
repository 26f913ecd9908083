"""ZeRO with offloading, on DeepSpeed's CPU accelerator. `make test-deepspeed` installs it."""

import os
import re
import shutil
import sys

import pytest
from harness import MIB, TORCHRUN

pytestmark = pytest.mark.needs(deepspeed="0.20")

WEIGHTS_BYTES = 12 * 2048 * 2049 * 4
SCRIPT = """
import os, torch, deepspeed
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(12)))
model[:FROZEN].requires_grad_(False)
offload = {"device": "cpu", "pin_memory": True}
zero = {"stage": STAGE, "offload_optimizer": offload, "reduce_bucket_size": 2**22, "allgather_bucket_size": 2**22}
zero |= {"offload_param": offload} if zero["stage"] == 3 else {}
config = {"train_micro_batch_size_per_gpu": 4, "optimizer": {"type": "AdamW"}, "zero_optimization": zero}
trained = [weight for weight in model.parameters() if weight.requires_grad]
engine, *_ = deepspeed.initialize(model=model, model_parameters=trained, config=config)
resumes = os.path.exists("saved")
if resumes:
    engine.load_checkpoint("saved")
for step in range(3):
    loss = engine(torch.randn(4, 2048)).square().mean()
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print("loss", loss.item().hex())
if not resumes:
    engine.save_checkpoint("saved")
"""
# The native backend locks pages for real. DeepSpeed compiles its kernels with the ninja beside this Python.
VARIABLES = {
    "DS_ACCELERATOR": "cpu",
    "DS_PIN_MEMORY_BACKEND": "native",
    "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"],
}


def script(stage, frozen_layers=0):
    return SCRIPT.replace("STAGE", str(stage)).replace("FROZEN", str(frozen_layers))


def run(project, source, *flags, **options):
    return project.run(source, *flags, command=("--", *TORCHRUN, "train.py"), env=VARIABLES, timeout=600, **options)


def losses(result):
    return [line for line in result.stdout.splitlines() if line.startswith("loss")]


@pytest.mark.parametrize("stage", [2, 3])
def test_offloaded_and_pinned_memory_is_added_up_over_the_ranks(project, stage):
    fresh, resumed = (run(project, script(stage)) for _ in range(2))

    roles = fresh.report["devices"]["cpu"]["roles"]
    assert fresh.causes == [] and "finished after 3 steps" in fresh.report["outcome"]
    assert roles["offloaded optimizer state"] == pytest.approx(WEIGHTS_BYTES, rel=0.01)  # two moments of one half
    assert min(roles["offloaded parameters"], roles["offloaded gradients"]) >= 0.99 * WEIGHTS_BYTES / 2
    assert "of the 2 ranks" in fresh.notes and "is offloaded state" in fresh.notes and "is pinned" in fresh.notes
    assert "loading took" in resumed.notes and "loading took" not in fresh.notes


def test_a_resume_that_the_host_cannot_hold_fits_once_its_files_are_mapped(project):
    source = script(2, frozen_layers=10)  # every rank reads the frozen weights too
    fresh = run(project, source)
    plain = run(project, source)
    limit = f"--host-limit={plain.peak_bytes - plain.finding['bytes'] // 2}"
    shutil.copytree(fresh.folder, project.folder / "run-3")

    killed = run(project, source, limit, expect=137)
    fix = "\n".join(re.findall("^#   (.*)", killed.finding["fix"], re.MULTILINE)[:3]).replace("...", '"saved"')
    cured = run(project, project.paste(fix, over="engine.load_checkpoint"), limit)

    print("Fresh, resumed, mapped:", *(f"{one.peak_bytes / MIB:.0f} MiB" for one in (fresh, plain, cured)))
    assert plain.causes == ["resume-peak"] and (killed.causes[0], killed.finding["ranks"]) == ("resume-peak", [0, 1])
    assert any("the fresh run before it" in line for line in killed.finding["evidence"])
    assert "is offloaded state" in killed.notes
    assert cured.causes == [] and losses(cured) == losses(plain) != []
