import pytest
from cause_evidence import SIDES, Run, found, names


@pytest.mark.parametrize(("size", "is_found"), SIDES)
def test_a_collection_that_a_forward_pass_fills(size, is_found):
    report = (run := Run()).dies_with(run.part(size, holder="Net.forward(): states", count=8)).explain()
    assert found(report)[:-1] == [("layer-outputs", size, "Net.forward(): states")] * is_found


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"holder": "outputs.hidden_states", "count": 8}, "layer-outputs"),
        ({"holder": "Net.forward(): skips", "count": 7}, "device-full"),
        ({"holder": "Net.forward(): states", "count": 8, "step": 0}, "device-full"),
        ({"holder": "main(): batches", "count": 8}, "device-full"),
    ],
)
def test_few_outputs_those_in_a_graph_and_other_collections_are_not_it(fields, cause):
    assert names((run := Run()).dies_with(run.part(6000, **fields)).explain()) == [cause]
