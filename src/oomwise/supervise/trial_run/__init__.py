"""Runs the user's command once more, for `fit` or `fix`, so that it harms no file."""

from oomwise.supervise.trial_run.project_copy import original_paths
from oomwise.supervise.trial_run.running import best_guard, guard_warning, trial_run
from oomwise.supervise.trial_run.scratch import scratch_folder

__all__ = ["best_guard", "guard_warning", "original_paths", "scratch_folder", "trial_run"]
