"""Whichever allocation of an operator is refused, spilling gives its plain values, or raises."""

import json
import sys

import operator_samples
import pytest

pytestmark = pytest.mark.needs(torch="2.9", expecttest="0")


@pytest.mark.variant(after=1)
@pytest.mark.parametrize(("stride", "samples"), [(50, 1), (1, 1)])
def test_on_the_simulated_gpu(project, stride, samples):
    done = project.call([sys.executable, operator_samples.__file__, "simulated", str(stride), str(samples)])
    found = json.loads(done.stdout)

    assert found.keys() <= {"counts", "raised"} and found["counts"]["rescued"] > 3000 / stride
    # These call `torch.tensor`, which allocates where no operator is met.
    assert all(name.startswith("masked.") for name in found.get("raised", []))
