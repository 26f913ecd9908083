"""Runs the user's command once more, for `fit` or `fix`, so that it changes no file and sends nothing."""

from oomwise.supervise.trial_run.access import Access
from oomwise.supervise.trial_run.notices import guard_warnings, unguarded, way_out_of
from oomwise.supervise.trial_run.project_copy import original_paths
from oomwise.supervise.trial_run.running import trial_run
from oomwise.supervise.trial_run.scratch import scratch_folder

__all__ = ["Access", "guard_warnings", "original_paths", "scratch_folder", "trial_run", "unguarded", "way_out_of"]
