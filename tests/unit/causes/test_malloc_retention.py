import pytest
from cause_evidence import Run, code, found, noted

from oomwise._base.devices import HOST


def trapping(size, floor=100, last_step=20, heap_free=1000, length=100):
    run = Run(HOST, floor).train(3).search(heap_free=0)
    return run.train(last_step - 3, traps=size, shape=(8, length)).search(heap_free=heap_free)


@pytest.mark.parametrize(
    ("size", "options", "is_found"),
    [
        (128, {}, True),
        (127, {}, False),
        (200, {"floor": 700}, True),
        (199, {"floor": 700}, False),
        (200, {"last_step": 19}, False),
        (150, {"heap_free": 50}, True),
        (150, {"heap_free": 49}, False),
        (150, {"heap_free": None}, False),
        # Where shapes vary, three times what a step needs is ordinary.
        (300, {"length": 101}, True),
        (299, {"length": 101}, False),
    ],
)
def test_resident_memory_that_rises_alone(size, options, is_found):
    assert found(trapping(size, **options).explain()) == [("malloc-retention", size, None)] * is_found


@pytest.mark.parametrize(("needs", "is_found"), [(300, True), (301, False)])
def test_a_heap_that_evaluation_needs_again_is_no_waste(needs, is_found):
    assert found(trapping(200).evaluate(needs=needs).explain()) == [("malloc-retention", 200, None)] * is_found


def test_the_ordinary_amount_is_a_note_unless_the_job_dies():
    assert noted(trapping(299, length=101).explain(), "usual where shapes vary")
    killed = trapping(299, length=101).ends(signal="SIGKILL", killer="kernel-oom").explain()
    assert found(killed) == [("malloc-retention", 299, None)]
    assert "mallopt(-3, 65536)" in code(killed.findings[0])
