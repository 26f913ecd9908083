import pytest
from log_samples import explain

from oomwise._base.oom_messages import oom_of

ERROR = "No executable batch size found, reached zero."


@pytest.mark.parametrize(("setting", "is_offered"), [("False", True), ("True", False)])
def test_it_offers_no_smaller_batch_and_nothing_that_is_on(setting, is_offered):
    (finding,) = explain(f"gradient_checkpointing={setting},\nRuntimeError: {ERROR}\n").findings

    assert finding.cause == "no-batch-fits"
    assert "max_length" in finding.fix and "Halve" not in finding.fix
    assert ("checkpointing" in finding.fix) == is_offered


def test_a_running_job_does_not_retry_it():
    assert oom_of(RuntimeError(ERROR)) is None
