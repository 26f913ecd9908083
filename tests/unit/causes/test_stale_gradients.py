import pytest
from cause_evidence import SIDES, Run, names


@pytest.mark.parametrize(("size", "is_found"), SIDES)
def test_gradients_that_the_optimizer_has_used(size, is_found):
    report = (run := Run().train(1)).dies_with(run.part(size, "gradients", need="unread")).explain()
    assert names(report) == ["stale-gradients" if is_found else "device-full"]


def test_gradients_that_are_being_accumulated_are_needed():
    assert names((run := Run().train(1)).dies_with(run.part(6000, "gradients")).explain()) == ["device-full"]
