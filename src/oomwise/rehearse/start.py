"""Prepares a process for `oomwise fit`, before its script has begun. Standard library only."""

import importlib
import json
import os
import sys
import traceback
from types import ModuleType

from oomwise._errors import OomwiseError
from oomwise.boot.imports import when_imported
from oomwise.boot.versions import FIT, require_version
from oomwise.evidence.cards import Card
from oomwise.evidence.rehearsal import Plan, Rehearsal
from oomwise.rehearse.fit.files import FileGuard


def arm(plan_text: str) -> None:
    folder, steps, card = json.loads(plan_text)
    plan = Plan(folder, steps, Card(*card))
    files = FileGuard(plan.folder)
    files.install()

    def begin(_: ModuleType) -> None:
        try:
            require_version(FIT)
            importlib.import_module("oomwise.rehearse.fit.session").Session(plan, files).begin()
        except OomwiseError as error:
            Rehearsal(ending="refused", problem=str(error)).save(plan.result_path())
            os._exit(1)
        except Exception:  # going on would train for real
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)

    when_imported("torch", begin)
