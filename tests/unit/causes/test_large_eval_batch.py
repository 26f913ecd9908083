import pytest
from cause_evidence import Run, names

from oomwise.evidence import records as r


def evaluating(rows, steps=5):
    run = Run().add(r.Batch(0, 1, {"x": [8, 100]})).train(steps)
    return run.add(r.Batch(steps, 1, {"x": [rows, 100]}, evaluation=True, location="train.py:30"))


@pytest.mark.parametrize(("rows", "steps", "is_found"), [(24, 5, True), (23, 5, False), (24, 0, False)])
def test_three_times_the_rows_of_steps_that_fitted(rows, steps, is_found):
    report = evaluating(rows, steps).fails(phase="evaluation").explain()
    assert names(report) == ["large-eval-batch" if is_found else "device-full"]
    assert "train.py:30" in report.findings[0].fix and "accumulate" not in report.findings[0].fix


def test_a_size_that_has_fitted_is_not_the_cause():
    assert names(evaluating(64).evaluate().fails(phase="evaluation").explain()) == ["device-full"]
