import pytest
from cause_evidence import Run, code, found
from log_samples import causes, message, prefixed, process


def two_ranks(held, uuid="GPU-a", live=8800):
    first = Run(rank=0).train()
    Run(rank=1, beside=first, uuid=uuid).train(needs=held - 100)
    return first.fails(live=live).explain()


@pytest.mark.parametrize(
    ("held", "uuid", "expected"),
    [
        (1000, "GPU-a", ("ranks-on-one-gpu", 1000, None)),
        (999, "GPU-a", ("device-full", None, None)),
        (1000, "GPU-b", ("device-full", None, None)),
    ],
)
def test_another_rank_on_the_same_card(held, uuid, expected):
    assert found(two_ranks(held, uuid)) == [expected]


def test_a_rank_is_not_blamed_for_memory_that_this_one_had():
    assert found(two_ranks(5000, live=9700)) == [("device-full", None, None)]


def test_the_jobs_own_ranks_are_not_called_other_processes():
    (finding,) = two_ranks(5000, live=4800).findings
    assert (finding.cause, finding.rank) == ("ranks-on-one-gpu", 0)
    assert "torch.cuda.set_device" in code(finding)


@pytest.mark.parametrize(
    ("prefix", "gpu", "others", "is_hinted"),
    [
        ("[rank0]: ", 0, [4, 5], True),
        ("[rank0]: ", 0, [4, 5.01], False),
        ("[rank0]: ", 0, [9], False),
        ("[rank1]: ", 0, [9], True),
        ("[rank1]: ", 1, [4, 5], False),
        ("", 0, [4, 5], False),
    ],
)
def test_a_log(prefix, gpu, others, is_hinted):
    clauses = "".join(process(size, pid) for pid, size in enumerate(others, 7)) + process(14)
    log = prefixed(prefix, message(live=13, clauses=clauses, gpu=gpu))
    assert causes(log) == ["other-process", *["ranks-on-one-gpu"] * is_hinted]
