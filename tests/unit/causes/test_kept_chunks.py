import pytest
from cause_evidence import Run, found

from oomwise.evidence.records import ChunkLoop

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
