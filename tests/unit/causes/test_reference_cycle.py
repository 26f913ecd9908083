import pytest
from cause_evidence import Run, found, noted

CYCLE = "Node.parent"


@pytest.mark.parametrize(
    ("floor", "size", "is_found", "is_noted"),
    [
        (100, 64, True, False),
        (100, 63, False, True),
        (800, 100, True, False),
        (800, 99, False, True),
        (100, 16, False, True),
        (100, 15, False, False),
    ],
)
def test_dead_objects_in_a_cycle(floor, size, is_found, is_noted):
    report = Run(floor=floor).grow(size, cycle=CYCLE).explain()
    assert found(report) == [("reference-cycle", size, "kept")] * is_found
    assert noted(report, CYCLE) == is_noted


@pytest.mark.parametrize(("floor_rise", "size"), [(100, 140), (200, 120)])
def test_it_gets_the_same_share_of_the_later_rise_as_of_the_earlier(floor_rise, size):
    report = Run().grow(100, floor_rise=floor_rise, cycle=CYCLE).train(2, rise=40).explain()
    assert found(report) == [("reference-cycle", size, "kept")]


def test_a_cycle_that_holds_graphs_is_fixed_by_collecting_it():
    (finding,) = Run().grow(100, cycle=CYCLE, in_graphs=1).explain().findings
    assert finding.cause == "reference-cycle" and "gc.collect()" in finding.fix
