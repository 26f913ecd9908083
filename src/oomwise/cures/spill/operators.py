"""Saves what an operator may change before it fails, so that a second run of it gives what the first would have."""

import functools
from typing import Any, NamedTuple

import torch

from oomwise._base.sizes import KIB
from oomwise._torch import private_api, simulation_api
from oomwise.probe.tensors import bit_sum, is_summable

_COPIED_BYTES = 256 * KIB
_OVERWRITE_ALL = ("aten::copy_", "aten::fill_", "aten::zero_")
# BatchNorm's kernels write these, and their schemas do not say so.
_STATISTICS = ("running_mean", "running_var")
_GROUPS = ("process_group", "group_name", "group")


class Effects(NamedTuple):
    """`updated` has the position and name of each argument that a second run would update twice."""

    can_repeat: bool
    is_random: bool = False
    updated: tuple[tuple[int, str], ...] = ()
    is_view: bool = False


@functools.cache
def effects_of(op: Any) -> Effects:
    name, argument_names = private_api.signature_of(op)
    if not name or "c10d" in name or not set(argument_names).isdisjoint(_GROUPS):  # the other ranks run it once
        return Effects(False)
    arguments = list(enumerate(simulation_api.schema_of(op).arguments))
    written = [(index, one) for index, one in arguments if one.alias_info and one.alias_info.is_write]
    if any("List" in str(one.type) and not one.is_out for _, one in written):  # it may have done some of them
        return Effects(False)
    is_view = not written and any(one.alias_info for _, one in arguments)
    # A kernel that goes element by element has all its memory before it writes.
    if name in _OVERWRITE_ALL or not {torch.Tag.pointwise, torch.Tag.inplace_view}.isdisjoint(op.tags):
        written = []
    written += [(index, one) for index, one in arguments if one.name in _STATISTICS and "backward" not in name]
    updated = {(index, one.name) for index, one in written if not one.is_out}
    return Effects(True, torch.Tag.nondeterministic_seeded in op.tags, tuple(updated), is_view)


class StateBefore:
    """Small arguments are copied. Of a large one there is only a checksum, which shows that it is still untouched."""

    def __init__(self, effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = (args[index] if index < len(args) else kwargs.get(name) for index, name in effects.updated)
        tensors = [one for one in given if isinstance(one, torch.Tensor)]
        self._is_whole = all(map(is_summable, tensors))
        tensors = tensors if self._is_whole else []
        self._copies = [(one, one.clone()) for one in tensors if one.nbytes <= _COPIED_BYTES]
        self._sums = [(one, bit_sum(one)) for one in tensors if one.nbytes > _COPIED_BYTES]
        generators = _generators(args, kwargs) if effects.is_random else []
        self._random_states = [(one, one.get_state()) for one in generators]

    def restore(self) -> bool:
        """Returns whether all is as it was."""
        for generator, state in self._random_states:
            generator.set_state(state)
        for tensor, copy in self._copies:
            tensor.data.copy_(copy)
        return self._is_whole and all(bool(bit_sum(tensor) == earlier) for tensor, earlier in self._sums)


def _generators(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Generator]:
    own = [one for one in (*args, *kwargs.values()) if isinstance(one, torch.Generator)]
    return own or [torch.default_generator, *torch.cuda.default_generators]
