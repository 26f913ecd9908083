"""The options come as one mapping, so that none of their names can collide with a checkpoint's keys."""

from collections.abc import Mapping
from typing import Any

from oomwise._base.errors import OomwiseError


def read_options(options: object, **defaults: Any) -> dict[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise OomwiseError(
            f"the options are a dict, not a {type(options).__name__}: pass objects by name, as model=..."
        )
    if unknown := [str(name) for name in options or () if name not in defaults]:
        raise OomwiseError(f"there is no option {unknown[0]}: use {' or '.join(defaults)}, and pass objects by name")
    return defaults | dict(options or {})
