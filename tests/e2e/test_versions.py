"""A library that is too old switches off the part that needs it, with one line, and nothing else."""

import pytest
from harness import with_prelude

TRAINS = with_prelude("print(*(train_step().item() for _ in range(3)))")


def posing_as(library, version, once_imported=None):
    """Changes the version just before oomwise's own callbacks for that import."""
    return f"""
import sys
from oomwise._base.import_hooks import _watcher
pose = lambda _: setattr(sys.modules["{library}"], "__version__", "{version}")
_watcher.waiting["{once_imported or library}"].insert(0, pose)
"""


def remarks(stderr):
    return [line for line in stderr.splitlines() if line.startswith("oomwise: ") and " needs " in line]


@pytest.mark.variant
@pytest.mark.parametrize(
    ("version", "part", "is_watched_inside"),
    [("2.2.2+cu121", "watching inside the job needs torch 2.3", False), ("2.3.1", "GPU needs torch 2.4", True)],
)
def test_an_old_torch_trains_on(project, version, part, is_watched_inside):
    result = project.run(posing_as("torch", version) + TRAINS, "--simulate-gpu=1GiB")

    (remark,) = remarks(result.stderr)
    assert part in remark and version in remark and len(result.stdout.split()) == 3
    assert result.records("sample") and bool(result.records("block")) == is_watched_inside


def test_fit_refuses_an_old_torch_before_the_script_can_train(project):
    script = project.write(posing_as("torch", "2.6.0") + "import torch; print('trained', flush=True)")
    done = project.oomwise("fit", "--show-output", script)

    assert done.returncode == 2 and "trained" not in done.stderr
    assert done.stderr.endswith("oomwise: `fit` needs torch 2.7 or later, and this is 2.6.0: upgrade it\n")


@pytest.mark.variant
def test_an_old_trainer_is_watched_and_not_protected(project):
    source = posing_as("transformers", "4.45.2", "transformers.trainer") + "import torch, transformers.trainer\n"
    result = project.run(source + TRAINS, "--protect")

    (remark,) = remarks(result.stderr)
    assert "protection needs transformers 4.46" in remark and "plain loop" not in result.stderr
    assert "finished after 3 steps" in result.report["outcome"]
