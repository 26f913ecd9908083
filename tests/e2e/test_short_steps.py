"""Steps that are only counted lose no step, phase or unusual batch."""

import pytest
from harness import with_prelude

LOOPS = {
    "accumulated": "forward().backward(); forward().backward(); sgd.step()",
    "two optimizers": "forward().backward(); sgd.step(); other.step()",
    "closure": "sgd.step(lambda: forward().backward())",
}
FAILURES = {
    "forward": "net[1].register_forward_hook(fail)",
    "backward": "net[0].weight.register_hook(fail)",
    "optimizer": "sgd.register_step_pre_hook(fail)",
}
SCRIPT = """
    from oomwise.probe import tracker
    other, rows = torch.optim.SGD([nn.Parameter(torch.ones(1))]), 4
    def forward():
        return net(torch.ones(rows, 32)).sum()
    def fail(*_):
        torch.empty(2**60, dtype=torch.uint8)
    handled, handle = [], tracker.Tracker.handle
    tracker.Tracker.handle = lambda self, event, arguments: handled.append(event) or handle(self, event, arguments)
    for step in range(1, 2001):
        rows = 64 if step == 1234 else 4
        if step == 2000:
            print(handled.count(tracker.Tracker.optimizer_ended))
            FAILURE
        LOOP
"""


@pytest.mark.variant
@pytest.mark.parametrize(
    ("loop", "phase"), [("accumulated", "backward"), ("two optimizers", "optimizer"), ("closure", "forward")]
)
def test_a_failure_and_a_large_batch_keep_their_step(project, loop, phase):
    source = with_prelude(SCRIPT.replace("FAILURE", FAILURES[phase]).replace("LOOP", LOOPS[loop]))

    result = project.run(source, expect=1)

    assert int(result.stdout) < 1999, "no step was only counted"
    assert [(failure["step"], failure["phase"]) for failure in result.records("failure")] == [(1999, phase)]
    assert [batch["index"] for batch in result.records("batch")] == [1, 1234]
    blocks = result.records("block")
    assert [step for block in blocks for step in range(block["first"], block["last"] + 1)] == list(range(1, 2000))
    roles = result.records("census")[-1]["roles"]["cpu"]
    assert roles["parameters"] >= 4 * (32 * 64 + 64 * 4)
