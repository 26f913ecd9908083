"""The five failures, their cures and `fit`, on PyTorch's own CUDA allocator.

Caps come from uncapped runs, since cards differ.
"""

import json
import sys

import pytest
from harness import MIB, ROOT

EXAMPLES = ROOT / "examples"
# cuBLAS's workspaces would be a large and card-dependent part of these small jobs.
NO_WORKSPACES = {"CUBLAS_WORKSPACE_CONFIG": ":0:0"}

pytestmark = pytest.mark.needs(torch="2.11")


class Card:
    def __init__(self, project):
        self.project = project

    def run(self, source, *flags, cap_bytes=None, conf="", expect=0):
        if cap_bytes is not None:
            conf = f"per_process_memory_fraction:{cap_bytes / self.project.card_bytes:.9f},{conf}".rstrip(",")
        variables = NO_WORKSPACES | {"PYTORCH_CUDA_ALLOC_CONF": conf}
        return self.project.run(source, *flags, env=variables, expect=expect)


@pytest.fixture
def card(project):
    return Card(project)


def example(name):
    return [(EXAMPLES / f"{name}{ending}.py").read_text() for ending in ("", "_cured")]


def peak(result, gauge):
    return result.report["devices"]["0"][f"peak_{gauge}"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "cause"),
    [("dies_on_resume", "retained-checkpoint"), ("leaking_trials", "trial-leak"), ("long_batch", "long-batch")],
)
def test_a_failure_is_named_and_its_cure_fits_the_same_cap(card, name, cause):
    faulty, cured = example(name)
    if name == "dies_on_resume":
        assert card.run(faulty).causes == []
    faulty_bytes, cured_bytes = peak(card.run(faulty), "allocated"), peak(card.run(cured), "reserved")
    assert cured_bytes < faulty_bytes
    cap_bytes = (faulty_bytes + cured_bytes) // 2

    died, lived = card.run(faulty, cap_bytes=cap_bytes, expect=1), card.run(cured, cap_bytes=cap_bytes)

    assert (died.report["out_of_memory"], died.causes[0], died.finding["where"]) == (True, cause, "cuda")
    assert not lived.report["out_of_memory"]


@pytest.mark.gpu
def test_fragmentation_yields_to_the_setting_that_replay_names_and_to_guard(card):
    faulty, cured = example("late_fragmentation")
    cap_bytes = int(1.1 * peak(card.run(faulty), "allocated"))
    died = card.run(faulty, "--trace", cap_bytes=cap_bytes, expect=1)
    snapshot = died.folder / died.records("failure")[0]["snapshot"]

    replayed = json.loads(card.project.oomwise("replay", "--json", f"--capacity={cap_bytes}", snapshot).stdout)
    best = replayed["devices"]["0"]["alternatives"][0]

    figures = died.report["figures"]
    assert figures["allocated"] + figures["requested"] <= cap_bytes
    assert replayed["out_of_memory"] and not best["out_of_memory"]
    assert not card.run(faulty, cap_bytes=cap_bytes, conf=best["settings"]).records("failure")
    if not card.project.null_card:  # Guard compares the losses of two passes before it splits a batch
        assert card.run(cured, cap_bytes=cap_bytes).records("rescue")


@pytest.mark.gpu
def test_workers_copy_the_records_beside_a_model_on_the_card(project):
    on_the_card = {"(1, 2)": "(1, 2).cuda()", "(lengths), labels": "(lengths.cuda()), labels.cuda()"}
    faulty, cured = example("copying_workers")
    for old, new in on_the_card.items():
        faulty, cured = faulty.replace(old, new), cured.replace(old, new)

    lived = project.run(cured)
    died = project.run(faulty, f"--host-limit={lived.peak_bytes + 300 * MIB}", expect=137)

    assert (died.causes[0], died.finding["holder"]) == ("worker-copy-on-write", "records") and lived.causes == []


TRAINING = """
import torch
from torch import nn
model, shape = MODEL
optimizer = torch.optim.AdamW(model.cuda().parameters())
for _ in range(3):
    with torch.autocast("cuda", torch.float16, enabled=AUTOCAST):
        loss = model(torch.randn(shape, device="cuda")).float().square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(torch.cuda.max_memory_reserved())
"""
MODELS = {
    "plain": "nn.Sequential(*(nn.Sequential(nn.Linear(4096, 4096), nn.GELU()) for _ in range(8))), (4096, 4096)",
    "attention": "nn.TransformerEncoder(nn.TransformerEncoderLayer(1024, 16, batch_first=True), 8), (16, 512, 1024)",
}


@pytest.mark.gpu
@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 0.01), (True, 0.05)])
@pytest.mark.parametrize("model", MODELS)
def test_fit_foretells_the_peak(project, model, autocast, tolerance):
    project.write(TRAINING.replace("MODEL", MODELS[model]).replace("AUTOCAST", str(autocast)))
    gpu = f"--gpu={project.card_bytes}"

    foretold = json.loads(project.oomwise("fit", "--json", gpu, "train.py", env=NO_WORKSPACES).stdout)["devices"]["0"]
    real_bytes = int(project.call([sys.executable, "train.py"], NO_WORKSPACES).stdout)

    assert foretold["peak_reserved"] == pytest.approx(real_bytes, rel=tolerance)
