import pytest
from cause_evidence import SIDES, Run, found


@pytest.mark.parametrize(("size", "is_found"), SIDES)
@pytest.mark.parametrize("in_eval_mode", [True, False])
def test_activations_under_a_switch_that_did_nothing(size, is_found, in_eval_mode):
    run = Run()
    report = run.dies_with(
        run.part(size, "activations", idle_checkpointing="unet", in_eval_mode=in_eval_mode)
    ).explain()
    assert found(report)[:-1] == [("idle-checkpointing", size, "unet")] * is_found
    assert ("unet.train()" in report.findings[0].fix) == (is_found and in_eval_mode)


def test_blocks_that_it_leaves_out():
    run = Run()
    part = run.part(6000, "activations", idle_checkpointing="net.single[*]", beside_checkpointed=True)
    assert "leaves out `net.single`" in run.dies_with(part).explain().findings[0].summary
