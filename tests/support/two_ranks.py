"""Runs a script on two gloo ranks, and collects what each reports."""

import json
from pathlib import Path

from harness import TORCHRUN

SET_UP = f"""
import contextlib, copy, gc, json, sys, time, torch, oomwise
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
sys.path.insert(0, {str(Path(__file__).parent)!r})
from guard_harness import *
dist.init_process_group("gloo")
rank = dist.get_rank()
def report(**figures):
    open(f"rank-{{rank}}.json", "w").write(json.dumps(figures))
"""
# PyTorch aborts if one of gloo's threads lets go of a tensor while Python shuts down.
_END = "\nimport os; sys.stderr.flush(); os._exit(0)\n"


def on_two_ranks(project, source):
    done = project.call([*TORCHRUN, project.write(SET_UP + source + _END)])
    assert done.returncode == 0, done.stderr
    return [json.loads((project.folder / f"rank-{rank}.json").read_text()) for rank in range(2)]
