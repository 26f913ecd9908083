"""Says which operators may run again after an OOM: those that are known to have changed nothing that stays."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from oomwise._torch import private_api, random_state, simulation_api
from oomwise.cures.spill.transfer import is_plain

# They set a tensor's shape or all of its values, whatever it held.
_OVERWRITING = ("aten::copy_", "aten::fill_", "aten::zero_", "aten::resize_", "aten::resize_as_")
# Arguments that kernels write, though their schemas do not say so.
_STATISTICS = ("running_mean", "running_var")
_SCRATCH = ("reserve", "workspace", "dropout_state")
# They take buffers straight from the allocator, to sort or scan their indices. The operators' samples show which do.
_SORTING = ("aten::index_put_", "aten::_index_put_impl_", "aten::masked_scatter_", "aten::embedding_renorm_")
# The room for a kernel's temporaries, for each byte of values and of indices that it reads.
_ROOM_FOR_VALUES, _ROOM_FOR_INDICES = 2, 8

_Arguments = tuple[tuple[int, str], ...]  # the position and the name of each


class Effects(NamedTuple):
    """`written` has the arguments that it changes. If it `can_repeat`, they can be put back or are overwritten."""

    can_repeat: bool
    written: _Arguments = ()
    statistics: _Arguments = ()
    is_random: bool = False
    is_view: bool = False
    has_temporaries: bool = True
    sorts: bool = False


@functools.cache
def effects_of(op: Any) -> Effects:
    name, argument_names = private_api.signature_of(op)
    if not name.startswith("aten::"):  # an extension or a collective may do anything
        return Effects(False, has_temporaries=bool(name) and "c10d" not in name)
    arguments = list(enumerate(simulation_api.schema_of(op).arguments))
    written = [(index, one) for index, one in arguments if one.alias_info and one.alias_info.is_write]
    statistics = [(index, one.name) for index, one in arguments if one.name in _STATISTICS and "backward" not in name]
    is_overwritten = name in _OVERWRITING or all(one.is_out or one.name in _STATISTICS for _, one in written)
    is_elementwise = "_foreach_" in name or not {torch.Tag.pointwise, torch.Tag.inplace_view}.isdisjoint(op.tags)
    return Effects(
        can_repeat=is_overwritten and set(argument_names).isdisjoint(_SCRATCH),
        written=tuple((index, one.name) for index, one in written),
        statistics=tuple(statistics),
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        is_view=not written and any(one.alias_info for _, one in arguments),
        has_temporaries=not is_elementwise,
        sorts=name in _SORTING,
    )


def _tensors_in(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors_in(value)


class OperatorCall:
    def __init__(self, effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._effects, self._args, self._kwargs = effects, args, kwargs
        self._written = self._tensors_at(effects.written)
        positions, names = {index for index, _ in effects.written}, {name for _, name in effects.written}
        others = [one for index, one in enumerate(args) if index not in positions]
        self.read = list(_tensors_in(others + [one for name, one in kwargs.items() if name not in names]))

    def _tensors_at(self, arguments: _Arguments) -> list[torch.Tensor]:
        args, kwargs = self._args, self._kwargs
        return list(_tensors_in(args[index] if index < len(args) else kwargs.get(name) for index, name in arguments))

    def can_repeat(self) -> bool:
        """It cannot if it may overwrite what it reads, as `add(x, y, out=x)` does."""
        if not (self._effects.can_repeat and all(map(is_plain, self._written))):
            return False
        written = set(map(private_api.storage_key_of, self._written))
        return not any(is_plain(one) and private_api.storage_key_of(one) in written for one in self.read)

    def room_bytes(self, meets_inner: bool) -> int:
        """Returns how much to have free before an operator that runs only once.

        If the tensors that it makes are met one by one, only the buffers for sorting and scanning indices are left.
        """
        for_values = 0 if meets_inner or not self._effects.has_temporaries else _ROOM_FOR_VALUES
        for_indices = _ROOM_FOR_INDICES if self._effects.sorts else for_values
        return sum(
            min(one.nbytes, one.untyped_storage().nbytes()) * (for_values if one.is_floating_point() else for_indices)
            for one in filter(is_plain, self.read if for_indices else ())
        )

    def save_state(self) -> None:
        self._layouts = [(one, one.shape, one.stride(), one.storage_offset()) for one in self._written]
        self._copies = [(one, one.clone()) for one in self._tensors_at(self._effects.statistics)]
        own = [one for one in (*self._args, *self._kwargs.values()) if isinstance(one, torch.Generator)]
        generators = own or [torch.default_generator, *torch.cuda.default_generators]
        self._states = [(one, one.get_state()) for one in generators] if self._effects.is_random else []

    def restore_state(self) -> None:
        for generator, state in self._states:
            random_state.set_state(generator, state)
        for tensor, copy in self._copies:
            tensor.data.copy_(copy)
        # A resize sets the shape before it allocates, and a second one would find nothing left to do.
        for tensor, shape, strides, offset in self._layouts:
            if (tensor.shape, tensor.stride(), tensor.storage_offset()) != (shape, strides, offset):
                tensor.as_strided_(shape, strides, offset)
