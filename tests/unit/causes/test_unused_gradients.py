import pytest
from cause_evidence import SIDES, Run, found


@pytest.mark.parametrize(("size", "is_found"), SIDES)
@pytest.mark.parametrize("is_untrained", [True, False])
def test_gradients_of_weights_that_no_optimizer_has(size, is_found, is_untrained):
    run = Run()
    report = run.dies_with(
        run.part(size, "gradients", holder="model", is_untrained=is_untrained), phase="backward"
    ).explain()
    assert found(report)[:-1] == [("unused-gradients", size, "model")] * (is_found and is_untrained)
