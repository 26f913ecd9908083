"""Starts oomwise in a process of the job, then runs the sitecustomize that this one hides on PYTHONPATH.

Every interpreter that the job starts runs this file, so it keeps to syntax that old ones can read.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [_entry for _entry in sys.path if os.path.abspath(_entry) != _here]

if sys.version_info >= (3, 10):
    try:
        import importlib.util

        # Loaded by path: this interpreter may belong to another environment, whose sys.path must stay as it is.
        _package = os.path.dirname(os.path.dirname(_here))
        _spec = importlib.util.spec_from_file_location("oomwise", os.path.join(_package, "__init__.py"))
        if _spec and _spec.loader and "oomwise" not in sys.modules:
            sys.modules["oomwise"] = importlib.util.module_from_spec(_spec)
            _spec.loader.exec_module(sys.modules["oomwise"])
        importlib.import_module("oomwise.boot").arm()
    except Exception:
        sys.modules.pop("oomwise", None)  # the supervisor still samples this process from outside

# Where there is no other, `site` swallows the ImportError, as it would have without us.
_this_module = sys.modules.pop("sitecustomize", None)
__import__("sitecustomize")
