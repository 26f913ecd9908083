import pytest
from cause_evidence import SIDES, Run, found, names


@pytest.mark.parametrize(("size", "is_found"), SIDES)
def test_all_but_one_of_the_masks(size, is_found):
    run = Run()
    masks = run.part(2 * size, "buffers", holder="net.blocks[*].mask", count=2, shape=[4096, 4096], dtype="bool")
    assert found(run.dies_with(masks).explain())[:-1] == [("repeated-buffer", size, "net.blocks[*].mask")] * is_found


@pytest.mark.parametrize("fields", [{"count": 1}, {"shape": [512, 4096]}, {"dtype": "int32"}])
def test_a_single_buffer_a_queue_and_quantised_weights_are_needed(fields):
    fields = {"count": 8, "shape": [4096, 4096], "dtype": "float32"} | fields
    assert names((run := Run()).dies_with(run.part(6000, "buffers", **fields)).explain()) == ["device-full"]
