import pytest
from cause_evidence import Run, found
from log_samples import BACKWARD, causes, message, steps

from oomwise.evidence.records import FrameworkSettings


@pytest.mark.parametrize(
    ("floor", "size", "peak", "fields", "excess"),
    [
        (100, 500, 264, {}, 64),
        (100, 500, 263, {}, None),
        (800, 500, 1000, {}, 100),
        (800, 500, 989, {}, None),
        (100, 64, 600, {}, 64),
        (100, 63, 600, {}, None),
        (100, 500, 600, {"resumes_optimizer": False}, None),
    ],
)
def test_a_load_that_peaks_above_training(floor, size, peak, fields, excess):
    report = Run(floor=floor).load(size, peak, **fields).train().explain()
    assert found(report) == [("resume-peak", excess, "saved")] * bool(excess)


@pytest.mark.parametrize(("peak", "expected"), [(264, [("resume-peak", 64, "saved")]), (263, [])])
def test_with_no_step_of_its_own_it_is_compared_with_the_fresh_run(peak, expected):
    run = Run().load(500, peak)
    run.process.fresh = Run().train().process
    assert found(run.explain()) == expected


@pytest.mark.parametrize(
    ("size", "phase", "expected"),
    [
        (1000, "load", ("resume-peak", 1000, "saved")),
        (999, "load", ("device-full", None, None)),
        (1000, "forward", ("device-full", None, None)),
    ],
)
def test_a_death_while_loading_needs_a_file_of_half_the_rise(size, phase, expected):
    assert found(Run(floor=8000).load(size).fails(phase=phase).explain()) == [expected]


def test_it_is_listed_after_a_smaller_cost_that_comes_at_every_step():
    assert found(Run().load(500, 800).grow(100).explain()) == [("leak", 100, "kept"), ("resume-peak", 500, "saved")]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "oomwise.load_checkpoint(path, model=model, optimizer=optimizer)"),
        ({"loader": "deepspeed"}, 'config.patch("load.mmap", True)'),
    ],
)
def test_the_fix_suits_the_loader(fields, expected):
    assert expected in Run().load(500, 600, **fields).train().explain().findings[0].fix


def test_only_trainer_is_offered_the_flag():
    settings = FrameworkSettings("transformers", "TrainingArguments", None, {"per_device_train_batch_size": 8})
    assert "--protect" in Run().add(settings).load(500, 600, statement=None).train().explain().findings[0].fix


@pytest.mark.parametrize(("last_step", "expected"), [(1050, "resume-peak"), (1051, "long-batch")])
def test_a_log_that_fails_soon_after_a_resume(last_step, expected):
    log = "Resuming from checkpoint-1000\n" + steps(1001, last_step) + BACKWARD + message()
    assert causes(log) == ["device-full", expected]
