"""Under torchrun, one rank runs out of memory alone."""

import pytest
from harness import TORCHRUN
from two_ranks import SET_UP, on_two_ranks


@pytest.mark.variant
def test_every_rank_gets_the_gradients_of_plain_ddp_or_an_error(project):
    first, second = on_two_ranks(
        project,
        """
class Counting(Language):
    def __init__(self, depth):
        super().__init__(depth=depth)
        self.register_buffer("scale", torch.ones(()))
        self.sometimes = nn.Parameter(torch.zeros(13))
        self.large = nn.Parameter(torch.ones(2**18))
    def forward(self, tokens):
        logits = super().forward(tokens) * self.scale * self.large[0]
        return logits + self.sometimes if rank else logits
def loss_of(ddp):
    return lambda batch: F.cross_entropy(ddp(batch["tokens"]).flatten(0, 1), batch["targets"].flatten())
def step(ddp, backward, batches, fault=contextlib.nullcontext()):
    ddp.zero_grad()
    ddp.module.scale += rank  # the broadcast must undo this
    with ddp.no_sync():
        backward(loss_of(ddp), batches[0])
    with fault:
        backward(loss_of(ddp), batches[1])
    return gradients(ddp)
def plain(loss_fn, batch):
    loss_fn(batch).backward()
def guarded(ddp):
    return oomwise.Guard(ddp, weight=tokens_in, separable=True).backward

ddp, batches = DDP(Counting(1), find_unused_parameters=True), [language_batch(seed=2 * rank + one) for one in (0, 1)]
expected = step(ddp, plain, batches)
step(ddp, guarded(ddp), batches, counter := FailAt())
positions = torch.tensor(counter.count)
dist.broadcast(positions, 1)
faults = [FailAt(position if rank else -1) for position in range(positions)]
injected = [error_of(step(ddp, guarded(ddp), batches, fault), expected) for fault in faults]
afterwards = error_of(step(ddp, plain, batches), expected)

ddp = DDP(Counting(6), find_unused_parameters=True)
batches = [language_batch(16, 1024, 2 * rank + one) for one in (0, 1)]
expected = step(ddp, plain, batches, free := Cap())
capped = [
    error_of(step(ddp, guarded(ddp), batches, Cap(share * free.peak_bytes if rank else 2**40)), expected)
    for share in (0.25, 0.6, 0.99)
]

began = time.monotonic()
try:
    guarded(ddp)(refusing(loss_of(ddp), 0 if rank else 99), batches[0])
except Exception as error:
    ending = type(error).__name__, str(error), time.monotonic() - began
next_step = error_of(step(ddp, guarded(ddp), batches), expected)

from torch.distributed._composable.fsdp import fully_shard  # where old versions have it too
try:
    oomwise.Guard(fully_shard(nn.Linear(4, 4)), repeatable=True)
except oomwise.OomwiseError as error:
    refusal = str(error)
report(errors=[*injected, afterwards, *capped, next_step], ending=ending, refusal=refusal)
""",
    )

    assert len(first["errors"]) > 100 and max(first["errors"] + second["errors"]) < 1e-5
    assert first["ending"][:2] == ["OomwiseError", "rank 1 could not finish this step: its own error says why"]
    assert second["ending"][0] == "OutOfMemoryError" and max(first["ending"][2], second["ending"][2]) < 10
    assert "under FSDP" in first["refusal"]


@pytest.mark.variant
def test_a_loss_with_a_collective_is_not_run_again_alone(project):
    first, second = on_two_ranks(
        project,
        """
ddp = DDP(Language())
def loss_fn(batch):
    dist.all_reduce(torch.ones(1))
    return refusing(lambda part: ddp(part["tokens"]).mean(), 0 if rank else 99)(batch)
try:
    oomwise.Guard(ddp, repeatable=True).backward(loss_fn, language_batch())
except Exception as error:
    report(error=type(error).__name__, notes=getattr(error, "__notes__", []))
""",
    )

    assert first["error"] == "OomwiseError" and "communicates with other ranks" in second["notes"][-1]


@pytest.mark.variant
@pytest.mark.parametrize("framework", ["lightning", "sft", "dpo"])
def test_a_framework_with_one_rank_short_of_memory(project, framework):
    first, second = on_two_ranks(
        project,
        f"""
import protected_runs
found = protected_runs.compare(protected_runs.{framework}, 0.85 if rank else 9, separable=True)
report(error=found.error, failures=found.failures, logs=found.logs, expected_logs=found.expected_logs)
""",
    )

    assert first["failures"] == 0 < second["failures"] and max(first["error"], second["error"]) < 1e-4
    assert first["logs"] == pytest.approx(first["expected_logs"], rel=1e-4, abs=1e-6)


@pytest.mark.variant
@pytest.mark.parametrize(
    "source",
    [
        "import protected_runs; protected_runs.compare(protected_runs.dpo, 0.1 if rank else 9, repeatable=True)",
        """
ddp = DDP(Language())
def loss_fn(batch):
    loss = refusing(lambda part: ddp(part["tokens"]).mean(), 0 if rank else 99)(batch)
    dist.all_gather(list(torch.ones(2, 1)), loss.detach()[None])
    return loss
oomwise.Guard(ddp, repeatable=True).backward(loss_fn, language_batch())
""",
    ],
    ids=["TRL's gather", "the user's"],
)
def test_the_job_ends_when_a_rank_gives_up_before_a_collective(project, source):
    done = project.call([*TORCHRUN, project.write(SET_UP + source)])

    assert done.returncode == 1 and "could not rescue" in done.stderr
