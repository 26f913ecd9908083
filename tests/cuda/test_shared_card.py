"""A card that is shared: with another process, with one that the driver does not list, or among the ranks."""

import subprocess
import sys

import pytest
from harness import TORCHRUN

GIB = 2**30
TRAINING = """
import time, torch
def train():
    model = torch.nn.Linear(8, 8).cuda()
    for _ in range(3):
        model(torch.ones(2, 8, device="cuda")).sum().backward()
def take(share):
    return torch.empty(int(share * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")
"""
# The supervisor reads the driver every two seconds.
VICTIM = f"{TRAINING}train()\nheld = take(0.3)\ntime.sleep(4.5)\nboth = held, take(0.3)\n"
NEIGHBOUR = f"{TRAINING}held = take(0.5)\nprint(flush=True)\ninput()\n"


@pytest.mark.gpu
@pytest.mark.whole_card
def test_another_process_holds_half_of_the_card(project):
    with project.start([sys.executable, project.write(NEIGHBOUR, "other.py")], stdin=subprocess.PIPE) as neighbour:
        neighbour.stdout.readline()
        result = project.run(VICTIM, expect=1)

    assert result.causes == ["other-process"]
    assert result.finding["bytes"] == pytest.approx(project.card_bytes / 2, abs=1.5 * GIB)
    if project.null_card:  # in a container, a real driver may give the host's pids
        assert f"beside the job's: {neighbour.pid}." in result.finding["evidence"][0]


@pytest.mark.gpu(hidden_bytes=12 * GIB, context_bytes=GIB // 2)
def test_a_process_in_another_container_holds_half_of_the_card(project):
    result = project.run(VICTIM, expect=1)

    assert (result.causes, result.finding["bytes"]) == (["other-process"], 12 * GIB)
    assert "outside this container" in result.finding["evidence"][0]


@pytest.mark.gpu(context_bytes=12 * GIB)
def test_what_the_job_holds_outside_pytorch_is_not_another_process(project):
    result = project.run(VICTIM, expect=1)

    assert "other-process" not in result.causes and result.report["figures"]["other_processes"] is None


RANKS = f"""{TRAINING}
torch.distributed.init_process_group("gloo")
for rank in range(2):
    if rank == torch.distributed.get_rank():
        held = take(0.6)
        train()
    torch.distributed.barrier()
"""


@pytest.mark.gpu(devices=2)
@pytest.mark.whole_card
def test_two_ranks_on_one_card_and_the_fix_that_parts_them(project):
    command = ("--", *TORCHRUN, "train.py")

    died = project.run(RANKS, command=command, expect=1)
    fixed = project.run(project.paste(died.finding["fix"], after="import time"), command=command)

    assert (died.causes, died.finding["rank"]) == (["ranks-on-one-gpu"], 1)
    assert died.finding["bytes"] == pytest.approx(0.6 * project.card_bytes, abs=GIB / 4)
    assert (fixed.causes, set(fixed.report["devices"])) == ([], {"cpu", "0", "1"})
