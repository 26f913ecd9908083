"""How a failed allocation is seen and recorded under PyTorch's real CUDA allocators."""

import pickle
import sys

import pytest
from harness import MIB

GIB = 1024 * MIB
ONE_STEP = """
import threading, time, torch
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters())
def step():
    model(torch.ones(2, 8, device="cuda")).sum().backward()
    optimizer.step()
step()
CARD = torch.cuda.get_device_properties(0).total_memory
"""

CAUGHT_THEN_REAL = """
def prefetch():
    time.sleep(600)
threading.Thread(target=prefetch, daemon=True).start()
def survive(action):
    try:
        action()
    except torch.OutOfMemoryError:
        pass
def directly():
    torch.empty(2 * CARD, dtype=torch.uint8, device="cuda")
def wide_gradient():
    return model.bias[:1].expand(CARD)[0]
def in_backward():
    wide_gradient().backward()
def in_grad():
    torch.autograd.grad(wide_gradient(), model.bias)
def in_thread():
    torch.empty(3 * CARD, dtype=torch.uint8, device="cuda")
for action in (directly, in_backward, in_grad):
    survive(action)
worker = threading.Thread(target=survive, args=[in_thread])
worker.start()
worker.join()
for _ in range(40):
    survive(directly)
tiles = []
while True:
    tiles.append(torch.empty(2**28, dtype=torch.uint8, device="cuda"))
"""


@pytest.mark.gpu
@pytest.mark.whole_card
def test_each_failure_has_its_own_line_and_the_fatal_one_is_diagnosed(project):
    result = project.run(ONE_STEP + CAUGHT_THEN_REAL, expect=1)

    failures = result.records("failure")
    lines = ("2 * CARD", "wide_gradient().backward", "autograd.grad", "3 * CARD")
    assert [failure["location"] for failure in failures[:4]] == list(map(project.line_of, lines))
    assert (failures[-1]["location"], failures[-1]["requested"]) == (project.line_of("tiles.append"), 256 * MIB)
    assert (result.folder / failures[-1]["snapshot"]).exists()
    assert result.report["figures"]["requested"] == 256 * MIB
    assert result.causes == ["device-full"]
    assert result.records("census")[-1]["holders"][0]["path"] == "tiles"


@pytest.mark.gpu(devices=2)
def test_a_replica_that_runs_none_of_the_users_code_fails_at_the_line_that_waits_for_it(project):
    source = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.ConstantPad1d((0, 2**38), 0)).cuda()
        torch.nn.DataParallel(model, [0, 1])(torch.ones(2, 1, device="cuda"))
    """
    result = project.run(source, expect=1)

    assert result.causes == ["oversized-request"]
    assert {failure["location"] for failure in result.records("failure")} == {project.line_of("DataParallel")}


CONVOLUTIONS = """
import torch
torch.backends.cudnn.benchmark = True
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Conv2d(8, 8, 3)).cuda()
optimizer = torch.optim.SGD(model.parameters())
for step in range(4):
    ballast = torch.empty(2**31 * (step == 2), dtype=torch.uint8, device="cuda")
    model(torch.ones(8, 3, 64, 64, device="cuda")).sum().backward()
    optimizer.step()
    del ballast
print(torch.cuda.memory_stats()["num_ooms"], torch.cuda.max_memory_allocated())
"""


@pytest.mark.gpu(workspace_bytes=23 * GIB)
def test_cudnns_workspace_is_neither_a_failure_nor_a_full_device(project):
    result = project.run(CONVOLUTIONS, "--strict")

    refusals, peak_bytes = map(int, result.stdout.split())
    assert refusals > 0 and peak_bytes > 23 * GIB
    assert (result.causes, result.records("failure"), list(result.folder.glob("*.pickle"))) == ([], [], [])
    assert "failure" not in {search["trigger"] for search in result.records("census")}


@pytest.mark.gpu
@pytest.mark.whole_card
def test_an_oom_under_cuda_malloc_async_is_recorded_with_its_figures(project):
    leak = """frames = []
while True:
    step()
    frames.append(torch.empty(2**29, dtype=torch.uint8, device="cuda"))"""

    result = project.run(ONE_STEP + leak, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, expect=1)

    assert (result.report["out_of_memory"], result.causes[0], result.finding["holder"]) == (True, "leak", "frames")
    figures = result.report["figures"]
    assert figures["requested"] == 512 * MIB and figures["free"] < GIB
    assert figures["allocated"] > 0.8 * project.card_bytes


@pytest.mark.gpu
def test_memory_that_cannot_be_pinned_is_the_hosts(project):
    result = project.run(f"{ONE_STEP}torch.empty(2**46, dtype=torch.uint8, pin_memory=True)", expect=1)

    assert (result.causes, result.finding["where"]) == (["host-alloc-failed"], "host")
    assert "pin_memory=False" in result.finding["fix"]


@pytest.mark.gpu
def test_a_compiled_model_fails_at_the_users_line(project):
    source = """
        import torch
        class Pairs(torch.nn.Linear):
            def forward(self, rows):
                return rows @ rows.T
        with torch.no_grad():
            torch.compile(Pairs(1, 1))(torch.ones(2**20, 8, device="cuda"))
    """
    result = project.run(source, env={"TORCHINDUCTOR_CACHE_DIR": str(project.folder / "cache")}, expect=1)

    assert str(project.folder / "cache") in result.stderr.partition("OutOfMemoryError")[0]
    assert result.causes == ["oversized-request"]
    assert result.finding["location"] in map(project.line_of, ("def forward", "rows @ rows.T"))


GPU_LOOP = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(1024, 1024)
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(1024)).sum().backward()
print(torch.cuda.is_initialized())
model.cuda()
torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)
kept = []
for step in range(STEPS):
    loss = model(torch.randn(64, 1024, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    kept.append(torch.ones(2**22, device="cuda"))
    print(loss.item().hex(), torch.cuda.max_memory_allocated())
"""


@pytest.mark.gpu
def test_cuda_is_not_started_early_and_the_jobs_counters_are_its_own(project):
    result = project.run(GPU_LOOP.replace("STEPS", "10"))

    assert result.stdout == project.call([sys.executable, "train.py"]).stdout
    assert result.report["devices"]["0"]["peak_allocated"] == int(result.stdout.split()[-1])


@pytest.mark.gpu
def test_a_cuda_oom_names_its_holder_and_keeps_a_trace(project):
    result = project.run(GPU_LOOP.replace("STEPS", "100"), "--trace", expect=1)

    assert (result.causes[0], result.finding["holder"], result.finding["where"]) == ("leak", "kept", "cuda")
    snapshot = pickle.loads((result.folder / result.records("failure")[0]["snapshot"]).read_bytes())
    assert "oom" in {event["action"] for event in snapshot["device_traces"][0]}
