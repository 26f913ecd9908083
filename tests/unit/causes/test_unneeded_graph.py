import pytest
from cause_evidence import SIDES, Run, found, names

from oomwise.evidence import records as r


def teacher(run, size, purpose="untrained", **fields):
    fields = {"branch": "main(): pair.teacher", "branch_location": "train.py:20"} | fields
    return run.part(size, "activations", purpose=purpose, module="pair.teacher.body[*]", **fields)


@pytest.mark.parametrize(("size", "is_found"), SIDES)
def test_activations_that_serve_no_optimizer(size, is_found):
    report = (run := Run().model()).dies_with(teacher(run, size)).explain()
    assert found(report)[:-1] == [("unneeded-graph", size, "main(): pair.teacher")] * is_found
    assert names(report)[-1] == "device-full"


def test_a_whole_call_gets_no_grad_and_a_part_of_one_gets_words():
    whole = (run := Run()).dies_with(teacher(run, 6000)).explain()
    partly = (run := Run()).dies_with(teacher(run, 6000, "inputs", branch=None)).explain()
    assert (names(whole), whole.findings[0].location, whole.findings[0].phase) == (
        ["unneeded-graph"],
        "train.py:20",
        "forward",
    )
    assert "torch.no_grad()" in whole.findings[0].fix and "torch.no_grad()" not in partly.findings[0].fix


def test_a_value_that_feeds_no_loss_is_named_by_its_variable():
    run = Run()
    report = run.dies_with(run.part(6000, "activations", purpose="no loss", holder="score(): entropies")).explain()
    assert found(report) == [("unneeded-graph", 6000, "score(): entropies")]


@pytest.mark.parametrize(("phase", "cause"), [("forward", "unneeded-graph"), ("backward", "device-full")])
def test_a_backward_pass_for_no_optimizer_at_all_is_meant(phase, cause):
    run = Run()
    run.add(r.Anatomy(0, "failure", phase, run.level(9800), parts=[teacher(run, 9000)])).fails(phase=phase)
    assert names(run.explain()) == [cause]
