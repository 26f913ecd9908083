import collections
import importlib.metadata

import hypothesis
import pytest
from packaging.version import Version

pytest.register_assert_rewrite("harness")

from harness import Project  # noqa: E402

# Shrinking a failure can take minutes.
PHASES = (hypothesis.Phase.explicit, hypothesis.Phase.generate)
hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, phases=PHASES)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--variants", choices=["too", "only"], help="Run the tests and cases marked `variant`.")


def pytest_collection_modifyitems(config, items):
    cases_seen, kept, left_out = collections.Counter(), [], []
    for item in items:
        mark = item.get_closest_marker("variant")
        cases_seen[item.function] += 1
        is_variant = mark is not None and cases_seen[item.function] > mark.kwargs.get("after", 0)
        is_wanted = config.getoption("variants") in ("too", "only" if is_variant else None)
        (kept if is_wanted else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not importlib.import_module("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")
    for mark in item.iter_markers("needs"):
        for library, oldest in mark.kwargs.items():
            try:
                is_usable = Version(importlib.metadata.version(library)) >= Version(oldest)
            except importlib.metadata.PackageNotFoundError:
                is_usable = False
            if not is_usable:
                pytest.skip(f"needs {library} {oldest} or later")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
