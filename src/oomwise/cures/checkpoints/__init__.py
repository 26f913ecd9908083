"""Saves and loads checkpoints without a second copy in memory. This module reads the arguments of both."""

from collections.abc import Mapping
from typing import Any

import torch

from oomwise._base.errors import OomwiseError


def read_options(options: object, **defaults: Any) -> dict[str, Any]:
    """Returns the options with their defaults. They come as one dict, so that none can collide with a file's keys."""
    if options is not None and not isinstance(options, Mapping):
        raise OomwiseError(
            f"the second argument is a dict of options, but got {type(options).__name__}: "
            "pass objects by name, as in model=model"
        )
    if unknown := [name for name in options or () if name not in defaults]:
        raise OomwiseError(f"there is no option {unknown[0]}: use {' or '.join(defaults)}, and pass objects by name")
    return defaults | dict(options or {})


def state_of(value: Any) -> Any:
    """Returns what is saved of one object: its state, or the value itself if it has none."""
    if isinstance(value, torch.Generator):
        return value.get_state()
    return value.state_dict() if hasattr(value, "state_dict") else value
