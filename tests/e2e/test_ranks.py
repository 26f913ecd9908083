"""Real launchers, on gloo."""

import socket
import sys

import pytest
from harness import MIB, OOMWISE, TIMEOUT_S, TORCHRUN, with_prelude

UNDER_TORCHRUN = ("--", *TORCHRUN, "train.py")
DDP = """
import os, signal, torch.distributed as dist
dist.init_process_group("gloo")
net, rank, kept = nn.parallel.DistributedDataParallel(net), dist.get_rank(), []
"""


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.mark.needs(torch="2.6")
@pytest.mark.variant
def test_two_nodes_under_fsdp2_share_a_folder_and_one_rank_runs_out_first(project):
    project.write("""
        import torch, torch.distributed as dist
        from torch import nn
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        net = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(2)))
        for part in (*net, net):
            fully_shard(part, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
        adam, everywhere = torch.optim.Adam(net.parameters()), []
        for step in range(40):
            everywhere.append(torch.ones(2**19))
            net(torch.randn(4, 1024)).square().mean().backward()
            adam.step()
        rows = torch.ones(1, 1024).expand(2**32 if dist.get_rank() == 1 else 4, -1)
        net(rows).square().mean().backward()
        """)
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launchers = [[*TORCHRUN[:3], *meeting, f"--node-rank={node}", "train.py"] for node in range(2)]

    nodes = [project.start([*OOMWISE, "run", "--out", "shared", "--", *launcher]) for launcher in launchers]
    errors = [node.communicate(timeout=TIMEOUT_S)[1] for node in nodes]
    report, host = project.explain("shared"), socket.gethostname()

    assert report["first_failure"] == {"rank": 1, "node": f"{host}/1", "out_of_memory": True}, errors
    assert "(2 ranks on 2 nodes)" in report["outcome"] and "Rank 0 died after it" in report["outcome"]
    by_cause = {one["cause"]: (one["rank"], one["ranks"], one["node"]) for one in report["findings"]}
    assert by_cause["long-batch"] == (1, [1], f"{host}/1") and by_cause["leak"] == (None, [0, 1], None)
    assert "oversized-request" not in by_cause  # the long batch accounts for the request
    assert report["findings"][0]["cause"] == "long-batch"
    assert set(report["devices"]) == {f"{host}/0:cpu", f"{host}/1:cpu"}
    # Each rank has half of the two layers, and Adam keeps two tensors for each.
    assert report["devices"][f"{host}/0:cpu"]["roles"]["optimizer state"] == pytest.approx(8 * MIB, rel=0.05)
    assert all("1 other launch ran beside this one" in error or "in full: oomwise explain" in error for error in errors)


@pytest.mark.variant
def test_an_elastic_restart_is_compared_with_the_fresh_attempt(project):
    source = """
        import os, torch, torch.distributed as dist
        from torch import nn
        dist.init_process_group("gloo")
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3)))
        net, adam = nn.parallel.DistributedDataParallel(model), torch.optim.Adam(model.parameters())
        def train():
            net(torch.randn(4, 1024)).square().mean().backward()
            adam.step()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
            saved = torch.load("last.pt")
            model.load_state_dict(saved["model"])
            adam.load_state_dict(saved["adam"])
        for step in range(3):
            train()
        if dist.get_rank() == 0:
            torch.save({"model": model.state_dict(), "adam": adam.state_dict(), "ema": torch.ones(2**24)}, "last.pt")
        dist.barrier()
        assert dist.get_rank() == 0, "a rank is lost"
        dist.barrier()
        """
    command = ("--", *TORCHRUN, "--max-restarts=1", "train.py")

    result = project.run(
        source, "--simulate-gpu=130MiB", command=command, expect=1, env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    )

    assert (result.causes[0], result.finding["location"]) == ("resume-peak", project.line_of("torch.load"))
    assert any("the fresh run before it peaked at" in line for line in result.finding["evidence"])
    assert "Attempt 1 of 2: Rank 1 failed first: it raised AssertionError. Rank 0 died after it." in result.notes


@pytest.mark.variant
@pytest.mark.parametrize("launcher", ["spawn", "torchrun", "accelerate"])
def test_each_launcher_names_the_rank_that_leaks_and_the_one_that_was_killed(project, launcher):
    source = f"""
import os, signal, torch, torch.distributed as dist
from torch import nn
def main(index=None):
    net = nn.Linear(32, 4)
    sgd = torch.optim.SGD(net.parameters(), lr=0.01)  # before the rank is known
    meeting = {{}} if index is None else dict(init_method="tcp://127.0.0.1:{free_port()}", rank=index, world_size=2)
    dist.init_process_group("gloo", **meeting)
    net, kept = nn.parallel.DistributedDataParallel(net), []
    for step in range(60):
        net(torch.randn(16, 32)).square().mean().backward()
        sgd.step()
        if dist.get_rank() == 0:
            kept.append(torch.ones(2**19))
        elif step == 50:
            os.kill(os.getpid(), signal.SIGKILL)
if __name__ == "__main__":
    main() if "RANK" in os.environ else torch.multiprocessing.spawn(main, nprocs=2)
"""
    accelerate = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    commands = {
        "spawn": ("train.py",),
        "torchrun": UNDER_TORCHRUN,
        "accelerate": ("--", *accelerate, f"--main_process_port={free_port()}", "train.py"),
    }

    result = project.run(source, command=commands[launcher], expect=1)

    assert (result.causes, result.finding["rank"], result.finding["node"]) == (["leak"], 0, socket.gethostname())
    assert (result.report["first_failure"]["rank"], result.report["out_of_memory"]) == (1, False)
    assert "Rank 1 failed first: it got SIGKILL. Rank 0 died after it." in result.report["outcome"]


@pytest.mark.variant
def test_a_leak_on_every_rank_is_one_finding_with_their_sum(project):
    source = with_prelude(f"{DDP}for step in range(50):\n    train_step()\n    kept.append(torch.ones(2**19))\n")

    result = project.run(source, command=UNDER_TORCHRUN)

    assert (result.causes, result.finding["rank"], result.finding["ranks"]) == (["leak"], None, [0, 1])
    assert result.finding["bytes"] == pytest.approx(2 * 100 * MIB, rel=0.15)
    assert result.report["first_failure"] is None


@pytest.mark.variant
def test_a_kill_of_the_whole_node_is_laid_to_the_rank_that_leaked(project):
    source = with_prelude(f"""{DDP}
import time
ballast = torch.ones(2**27 * (rank == 0))
for step in range(2000):
    train_step()
    time.sleep(0.02)
    kept.append(torch.ones(2**20 * rank))
""")

    result = project.run(source, "--host-limit=1500MiB", command=UNDER_TORCHRUN, expect=137)

    assert (result.causes, result.finding["rank"]) == (["leak"], 1)
    assert "Ranks 0, 1 were killed together." in result.report["outcome"]
    assert result.report["first_failure"]["rank"] is None


@pytest.mark.variant
def test_a_resume_in_a_new_default_folder_finds_the_run_that_saved_its_checkpoint(project):
    from test_examples import EXAMPLES

    script = project.write((EXAMPLES / "dies_on_resume.py").read_text())
    other = project.write(with_prelude("train_step()\ntorch.save(net.state_dict(), 'other.pt')"), "other.py")

    *_, resumed = [project.oomwise("run", "--simulate-gpu=340MiB", one) for one in (script, other, script)]

    assert "the fresh run before it peaked at 2" in " ".join(resumed.stderr.split())
    assert "the fresh run before it peaked at 2" in " ".join(project.oomwise("explain", "--all").stdout.split())


CHILDREN = """
def work(rank):
    os.environ["RANK"] = str(rank)
    for step in range(3):
        train_step()
    if rank == 1:
        FAULT
if __name__ == "__main__":
    START
"""
SPAWN = "torch.multiprocessing.start_processes(work, nprocs=2, start_method='fork')"
PROCESS = "child = torch.multiprocessing.Process(target=work, args=(1,)); child.start(); child.join(); sys.exit(1)"


@pytest.mark.parametrize(
    ("start", "fault", "words"),
    [
        (SPAWN, "torch.empty(2**42)", "Rank 1 failed first: it ran out of memory"),
        (PROCESS, "torch.empty(2**42)", "failed with RuntimeError"),
        (SPAWN, "{}['label']", "Rank 1 failed first: it raised KeyError"),
    ],
)
@pytest.mark.variant
def test_an_error_outside_the_model_ends_a_child(project, start, fault, words):
    source = with_prelude("import os, sys" + CHILDREN.replace("START", start).replace("FAULT", fault))

    result = project.run(source, expect=1)

    assert words in result.report["outcome"]
    assert result.causes == ["oversized-request"] * ("empty" in fault)
    assert "hooks.py" not in result.stderr or sys.version_info < (3, 11)
