"""`--protect` on unedited loops of the user's own."""

import pytest
from harness import MIB, ROOT, TORCHRUN, with_prelude

pytestmark = pytest.mark.needs(torch="2.9")
LOOPS = (ROOT / "tests" / "support" / "plain_loops.py").read_text()
PRINT = "import hashlib; print(hashlib.sha256({}.numpy().tobytes()).hexdigest(), flush=True)\n"
ROOMY, SMALL = "--simulate-gpu=8GiB", "--simulate-gpu=30MiB"


def own_lines(result):
    return [line for line in result.stderr.splitlines() if line.startswith("oomwise: step")]


def test_one_long_batch_is_spilled_and_still_named(project):
    source = LOOPS + PRINT.format("contrastive(24, counts=[256] * 6 + [4096, 256])")

    free, died = project.run(source, ROOMY), project.run(source, SMALL, expect=1)
    rescued = project.run(source, SMALL, "--protect")

    assert rescued.stdout == free.stdout != "" and "--protect" in died.finding["fix"]
    assert free.report["devices"]["0"]["peak_allocated"] > 3 * 30 * MIB
    assert [line.partition("; moved")[0] for line in own_lines(rescued)] == ["oomwise: step 7 ran out of memory"]
    assert [(one["cause"], one["where"], one["step"]) for one in rescued.report["findings"]] == [
        ("long-batch", "simulated", 7)
    ]
    assert "to the host, and the run went on" in rescued.finding["evidence"][-1]


@pytest.mark.variant
def test_when_every_step_spills_the_verdict_says_so_and_blames_no_host_memory(project):
    result = project.run(f"import oomwise; oomwise.protect()\n{LOOPS}contrastive(24, counts=[4096] * 6)", SMALL)

    assert [(one["cause"], one["where"]) for one in result.report["findings"]] == [("device-full", "simulated")]
    assert "a smaller batch would be faster" in result.notes
    assert ["so far" in line for line in own_lines(result)] == [False, True, True, True]


@pytest.mark.variant
def test_a_leak_that_is_spilled_is_still_the_devices(project):
    source = """
        side, scores = nn.Linear(32, 4096).cuda(), []
        net.cuda()
        for step in range(60):
            scores.append(side(torch.randn(256, 32).cuda()).softmax(-1).amax(-1).mean())
            net(torch.randn(4, 32).cuda()).sum().backward()
            sgd.step()
    """
    result = project.run(with_prelude(source), "--simulate-gpu=60MiB", "--protect")

    assert [(one["cause"], one["where"]) for one in result.report["findings"]] == [("retained-graph", "simulated")]


@pytest.mark.variant
def test_the_host_limit_is_never_passed(project):
    source = f"{LOOPS}contrastive(DEPTH)"
    idle_bytes = project.run(source.replace("DEPTH", "1"), SMALL, "--protect").peak_bytes

    died = project.run(
        source.replace("DEPTH", "120"), SMALL, "--protect", f"--host-limit={idle_bytes + 250 * MIB}", expect=1
    )

    assert "the host has no room for more. It had released caches and moved" in died.stderr
    assert died.finding["where"] == "simulated"


RANKS = """
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo")
def sharded(net):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for part in (*net.blocks, net):
        fully_shard(part, mesh=mesh)
    return net
torch.manual_seed(dist.get_rank())
net, losses = WRAP(Tower(24)), []
adam = torch.optim.Adam(net.parameters())
for step in range(6):
    (loss := net(torch.randn(4096 if (step, dist.get_rank()) == (4, 1) else 256, WIDTH)).square().mean()).backward()
    losses.append(loss.item())
    adam.step()
    adam.zero_grad()
state = [getattr(one, "_local_tensor", one).flatten().tolist() for one in net.state_dict().values()]
open(f"{dist.get_rank()}.txt", "w").write(repr([losses, state]))
dist.destroy_process_group()
"""


@pytest.mark.variant
@pytest.mark.parametrize("wrap", ["nn.parallel.DistributedDataParallel", "sharded"])
def test_one_rank_alone_meets_the_long_batch(project, wrap):
    def train(*flags):
        result = project.run(LOOPS + RANKS.replace("WRAP", wrap), *flags, command=("--", *TORCHRUN, "train.py"))
        return result, [(project.folder / f"{rank}.txt").read_text() for rank in range(2)]

    (free, expected), (rescued, found) = train(ROOMY), train(SMALL, "--protect")

    assert found == expected and free.report["devices"]["0"]["peak_allocated"] > 3 * 30 * MIB
    assert len(own_lines(rescued)) == 1 and (rescued.causes[0], rescued.finding["rank"]) == ("long-batch", 1)


@pytest.mark.variant
def test_workers_that_fork_in_the_middle_of_a_step_and_a_trainers_flag(project):
    source = """
        net.cuda()
        for epoch in range(2):
            for rows in torch.utils.data.DataLoader(torch.ones(4, 32), 2, num_workers=1):
                net(rows.cuda()).sum().backward()
        sgd.step()
        import oomwise.frameworks.common.protection_state as state
        print(*state.process.promises)
    """
    assert (
        project.run(with_prelude(source), ROOMY, "--protect", "--repeatable", "--no-separable").stdout == "True False\n"
    )
    refused = project.oomwise("run", "--separable", "train.py")
    assert refused.returncode == 2 and refused.stderr.endswith("add --protect\n")
