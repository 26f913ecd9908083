import pytest
from cause_evidence import SIDES, Run, found, names


def copy(run, size, **fields):
    return run.part(size, holder="stopper.best", is_users=True, copy_bytes=size, **fields)


@pytest.mark.parametrize(("size", "is_found"), SIDES)
def test_a_copy_that_the_step_does_not_read(size, is_found):
    report = (run := Run().train()).dies_with(copy(run, size, need="unread")).explain()
    assert found(report)[:-1] == [("weights-copy", size, "stopper.best")] * is_found


@pytest.mark.parametrize("phase", ["forward", "other"])
def test_a_copy_that_each_step_reads_is_needed(phase):
    assert names((run := Run().train()).dies_with(copy(run, 6000), phase=phase).explain()) == ["device-full"]


def test_a_copy_that_is_being_made_counts_its_request():
    report = (run := Run().train()).dies_with(copy(run, 1300, is_in_running_call=True), phase="other").explain()
    assert (found(report)[0], report.findings[0].location) == (("weights-copy", 1500, "stopper.best"), "train.py:7")
