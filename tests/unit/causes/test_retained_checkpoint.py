import pytest
from cause_evidence import Run, found, names, noted


@pytest.mark.parametrize(
    ("floor", "size", "is_found"), [(100, 64, True), (100, 63, False), (900, 100, True), (900, 99, False)]
)
def test_a_checkpoint_that_outlives_its_load(floor, size, is_found):
    report = Run(floor=floor).load(100, retained=size, steps_retained=1).train().explain()
    assert found(report) == [("retained-checkpoint", size, "saved")] * is_found
    assert noted(report, "`saved` still holds") != is_found


def test_with_no_step_after_it_it_counts_only_if_memory_ran_out():
    assert names(Run().load(100, retained=100).explain()) == []
    assert names(Run().load(100, retained=100).fails().explain()) == ["retained-checkpoint"]


@pytest.mark.parametrize(
    ("path", "variable", "expected"),
    [
        ("main(): saved['model']", "saved", "del saved"),
        ("trainer.saved['model']", "self.saved", "del self.saved"),
        ("weights", "saved", "del weights"),
    ],
)
def test_the_fix_deletes_the_whole_variable(path, variable, expected):
    (finding,) = Run().load(100, retained=100, steps_retained=1, path=path, variable=variable).explain().findings
    assert finding.holder == path and f": {expected}\n" in finding.fix
