import pytest
from cause_evidence import CELL, Run, code, found, names
from log_samples import BACKWARD, MAIN, causes, message, steps, traceback

from oomwise.evidence.records import Batch

FIXED, VARIED = [100] * 10, [60, 70, 80, 90, 100] * 2


def trained(lengths=FIXED, floor=100):
    run = Run(floor=floor)
    for length in lengths:
        run.train(1, shape=(8, length))
    return run


def given(run, shape, **fields):
    return run.add(Batch(run.step, run.step + 1, {"x": shape}, location=CELL, **fields))


@pytest.mark.parametrize(
    ("usual", "length", "floor", "excess", "is_found"),
    [
        (FIXED, 150, 100, 100, True),
        (FIXED, 149, 100, 100, False),
        (VARIED, 200, 100, 100, True),
        (VARIED, 199, 100, 100, False),
        ([100, 100], 200, 100, 100, True),
        ([100], 200, 100, 100, False),
        (FIXED, 200, 100, 64, True),
        (FIXED, 200, 100, 63, False),
        (FIXED, 200, 300, 100, True),
        (FIXED, 200, 300, 99, False),
    ],
)
def test_a_batch_that_sets_the_peak(usual, length, floor, excess, is_found):
    report = trained(usual, floor).train(1, needs=100 + excess, shape=(8, length)).explain()
    assert found(report) == [("long-batch", excess, "x")] * is_found
    assert [finding.step for finding in report.findings] == [len(usual) + 1] * is_found


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (150, ("long-batch", "measured")),
        (149, ("long-batch", "likely")),
        (120, ("long-batch", "likely")),
        (119, ("device-full", "measured")),
    ],
)
def test_a_batch_on_which_memory_runs_out(length, expected):
    (finding,) = given(trained(), [8, length]).fails().explain().findings
    assert (finding.cause, finding.confidence, finding.step) == (*expected, 11)


def test_a_batch_that_was_survived_does_not_explain_a_later_death():
    assert names(given(trained(), [8, 200]).train(1, shape=(8, 200)).fails().explain()) == ["device-full"]


@pytest.mark.parametrize(("length", "expected"), [(120, ["long-batch"]), (119, ["oversized-request"])])
def test_it_explains_a_request_that_is_too_large(length, expected):
    assert names(given(trained(), [8, length]).fails(request=20_000).explain()) == expected


@pytest.mark.parametrize(
    ("shape", "argument", "expected"),
    [
        ([8, 200], "audio", "audio[:, :100]"),
        ([16, 100], "audio", "audio[:8]"),
        ([8, 200], "batch['wave']", "batch['wave'][:, :100]"),
        ([8, 200], "input_ids", "max_length=100)"),
    ],
)
def test_a_crop_of_the_callers_variable_is_only_advice(shape, argument, expected):
    (finding,) = given(trained(), shape, arguments={"x": argument}).fails().explain().findings
    assert (finding.holder, code(finding)) == (argument, "")
    assert expected in finding.fix.partition("it discards data")[2]


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (steps(198, 200) + BACKWARD + message(), ["device-full", "long-batch"]),
        (steps(197, 199) + BACKWARD + message(), ["device-full"]),
        ("Epoch 2\n" + BACKWARD + message(), ["device-full", "long-batch"]),
        ("Epoch 1\n" + BACKWARD + message(), ["device-full"]),
        (steps(198, 200) + traceback(MAIN, "/work/run/fit.py:9 evaluate f()") + message(), ["device-full"]),
        (steps(198, 200) + BACKWARD + message(live=14, spare=8), ["fragmentation"]),
    ],
    ids=["step 200", "step 199", "epoch 2", "epoch 1", "in evaluation", "fragmented"],
)
def test_a_log_that_fails_late_in_training(log, expected):
    assert causes(log) == expected


@pytest.mark.parametrize(
    ("usual", "larger", "is_found"),
    [((8, 1), (8, 500), False), ((8, 2), (8, 500), True), ((8, 100), (15, 100), False), ((8, 100), (16, 100), True)],
)
def test_a_prompt_before_single_tokens_and_a_somewhat_larger_batch_size_are_meant(usual, larger, is_found):
    report = Run().train(20, shape=usual).train(1, needs=900, shape=larger).train(5, shape=usual).explain()
    assert names(report) == ["long-batch"] * is_found
