import pytest
from cause_evidence import Run, found, names
from log_samples import BACKWARD, MAIN, SITE, causes, message, steps, traceback

from oomwise.evidence.records import Phase

IN_ADAM = traceback(MAIN, f"{SITE}/torch/optim/adam.py:9 _init_group torch.zeros_like(p)")
FULL = ("device-full", None, None)


def stepping(run, optimizer="AdamW", level=100):
    return run.add(Phase(run.step, run.level(level), "optimizer", "train.py:14", optimizer))


@pytest.mark.parametrize(
    ("optimizer", "weights", "phase", "expected"),
    [
        ("AdamW", 450, "optimizer", ("optimizer-step", 900, "AdamW.state")),
        ("AdamW", 449, "optimizer", FULL),
        ("SGD", 900, "optimizer", ("optimizer-step", 900, "SGD.state")),
        ("SGD", 899, "optimizer", FULL),
        ("AdamW", 450, "backward", FULL),
    ],
)
def test_a_death_in_the_first_step_is_judged_by_the_optimizers_kind(optimizer, weights, phase, expected):
    assert found(stepping(Run().model(weights), optimizer, level=9000).fails(phase=phase).explain()) == [expected]


@pytest.mark.parametrize(
    ("peak", "state", "expected"),
    [(9200, 920, [("optimizer-step", 920, "AdamW.state")]), (9200, 919, [FULL]), (9199, 920, [])],
)
def test_a_peak_near_the_limit_is_judged_by_the_measured_state(peak, state, expected):
    run = stepping(Run().model(2000)).train(needs=peak - 100, phase="optimizer")
    assert found(run.search(roles={"optimizer state": state}).explain()) == expected


def test_waste_comes_before_this_ordinary_cost():
    assert names(stepping(Run().model(2000)).grow(1000).fails(phase="optimizer").explain()) == ["leak"]


@pytest.mark.parametrize(
    ("step", "frames", "expected"),
    [(199, IN_ADAM, ["optimizer-step"]), (200, IN_ADAM, ["long-batch"]), (199, BACKWARD, [])],
    ids=["early", "late", "elsewhere"],
)
def test_a_log_that_fails_in_the_optimizer(step, frames, expected):
    assert causes(steps(step - 2, step) + frames + message()) == ["device-full", *expected]
