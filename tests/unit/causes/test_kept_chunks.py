import pytest
from cause_evidence import Run, found, names

from oomwise.evidence.records import Anatomy, ChunkLoop

LOOP = ChunkLoop("train.py:12", "score")


def chunks(size=6000, count=8, loop=LOOP, **fields):
    run = Run()
    part = run.part(size, "activations", count=count, shape=[500, 4096], dtype="float32", **fields)
    return run.dies_with(part, chunk_loop=loop).explain()


@pytest.mark.parametrize(
    ("fields", "is_found"),
    [
        ({"size": 3920}, True),
        ({"size": 3919}, False),
        ({"count": 3}, True),
        ({"count": 2}, False),
        ({"loop": None}, False),
        ({"module": "encoder", "location": "train.py:12"}, True),
        ({"module": "encoder", "location": "train.py:11"}, False),
    ],
)
def test_a_loop_over_chunks_keeps_most_of_what_is_in_memory(fields, is_found):
    assert (("kept-chunks", fields.get("size", 6000), None) in found(chunks(**fields))) == is_found


def test_it_names_the_function_and_the_loops_line():
    finding = chunks().findings[0]
    assert "`score()`" in finding.summary and finding.location == "train.py:12" and "checkpoint(" in finding.fix


@pytest.mark.parametrize("is_hidden", [False, True])
def test_what_nothing_holds_counts_as_chunks_unless_torch_hides_activations(is_hidden):
    run = Run()
    fields = {"parts": [run.part(800, "parameters")], "chunk_loop": LOOP, "hides_activations": is_hidden}
    run.add(Anatomy(0, "failure", "forward", run.level(9800), "train.py:12", **fields))

    assert ("kept-chunks" in names(run.fails(200, phase="forward").explain())) != is_hidden
