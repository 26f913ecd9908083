import pytest
from cause_evidence import Run, found, mib
from generated_recordings import START

from oomwise._base.devices import HOST
from oomwise.evidence import records as r


def queued(size, factor=10, total=1000, before=0):
    run = Run(HOST).train().sample(300, limit=1000, shared_files=mib(before))
    run.launch.add(
        r.Sample(START + 2, mib(total), r.Limit("cgroup", mib(1000)), mib(1000 - total), shared_files=mib(size))
    )
    run.add(r.Workers(START + 1, 0, 1, [200, 201], True, location="train.py:4", prefetch_factor=factor))
    return run.explain()


@pytest.mark.parametrize(
    ("size", "total", "before", "is_found"),
    [(200, 1000, 0, True), (199, 1000, 0, False), (600, 900, 0, False), (600, 1000, 500, False)],
)
def test_a_fifth_of_a_job_that_is_near_its_limit(size, total, before, is_found):
    assert found(queued(size, total=total, before=before)) == [("prefetch-queue", 160, None)] * is_found


def test_fewer_workers_are_advised_only_when_the_factor_is_already_low():
    high, low = (queued(400, factor).findings[0].fix for factor in (10, 2))
    assert ": prefetch_factor=2" in high and "may change" not in high
    assert "num_workers=1, prefetch_factor=1" in low and "may change" in low
