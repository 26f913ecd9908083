"""Works out the largest, or the smallest, result of an operator whose size depends on values."""

from typing import Any

import torch

from oomwise._torch import simulation_api
from oomwise.simulate.ops import Op, TensorLayout, tensors_in


def dense(size: tuple[int, ...], dtype: torch.dtype) -> TensorLayout:
    shape_only = torch.empty(size, dtype=dtype, device="meta")
    return TensorLayout(size, shape_only.stride(), dtype, shape_only.nbytes)


def bounded_layouts(op: Op, args: Any, kwargs: dict[str, Any], is_smallest: bool) -> Any:
    """PyTorch's own rules give each such size its bounds. With no upper one, an input's length is taken."""
    rows = max((len(one) if one.dim() else 1 for one in tensors_in(args[:1])), default=1)

    def size_within(lowest: int, highest: int | None) -> int:
        if highest is None:  # a lowest size is one that the job has asked for, as `minlength` is
            return lowest if lowest > 1 else 1 if is_smallest else rows
        return min(highest, max(1, lowest)) if is_smallest else highest

    def describe(result: Any) -> Any:
        if isinstance(result, torch.Tensor):
            return dense(tuple(size_within(*simulation_api.bounds_of(size)) for size in result.shape), result.dtype)
        if isinstance(result, (list, tuple)):
            return (list if isinstance(result, list) else tuple)(map(describe, result))
        return result if result is None else 0

    return describe(simulation_api.run_with_unknown_sizes(op, args, kwargs))
