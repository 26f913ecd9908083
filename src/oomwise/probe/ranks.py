"""This process's place in a distributed job."""

import os

import torch


def _number_in(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def own_rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return int(torch.distributed.get_rank())
    return _number_in("RANK")


def node_rank() -> int | None:
    """As torchrun sets it. It tells two launchers on one machine apart."""
    return _number_in("GROUP_RANK")
