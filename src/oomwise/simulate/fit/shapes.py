"""Runs each operator on shapes alone, unless its values are known and cheap."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from oomwise._base.sizes import MIB
from oomwise._torch import private_api, simulation_api
from oomwise.evidence.cards import Card
from oomwise.probe.user_frames import frames_outward
from oomwise.simulate.charging import Charging, could_outgrow
from oomwise.simulate.fit import workspaces
from oomwise.simulate.fit.kernels import Kernels
from oomwise.simulate.fit.ledger import RehearsalLedger
from oomwise.simulate.fit.reads import note_guess
from oomwise.simulate.fit.samples import Samples
from oomwise.simulate.fit.values import SMALL_BYTES, Values
from oomwise.simulate.ops import Alias, Layout, Op, Traits, layouts_in, tensors_in, written_by

_ALWAYS_CHEAP_BYTES = 16 * 1024
_LARGEST_HOST_BYTES = 256 * MIB
_LARGEST_DEVICE_BYTES = 160 * MIB
_LARGEST_DEVICE_FLOAT_BYTES = 4 * MIB
_MASK_SOURCES = (torch.bool, torch.int64, torch.int32)
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_IN_PLACE_IN_BACKWARD = ("add", "scatter", "scatter_add", "index_put", "index_add", "masked_scatter", "put")
_ANSWERS = {"equal": False, "allclose": False}


class ShapeOnly(Charging):
    def __init__(self, ledger: RehearsalLedger, card: Card, give_up: Callable[[str], NoReturn]) -> None:
        super().__init__(ledger)
        self.values, self.samples, self.kernels = Values(), Samples(ledger), Kernels(ledger, card, give_up)
        self._ledger, self._give_up = ledger, give_up
        self._card = card
        self._threads_with_cublas: set[bool] = set()

    def take_apart(self, op: Op, args: Any, kwargs: Any) -> Any:
        return self.kernels.run(op, *args, **kwargs)

    def run(self, op: Op, traits: Traits, args: Any, kwargs: Any, tensors: list[Any], is_on_device: bool) -> Any:
        if is_on_device and (traits.name.startswith("c10d") or any(one.layout is not torch.strided for one in tensors)):
            self._give_up(f"{op.name()}, and neither collectives nor sparse tensors are modelled")
        result = self._result(op, traits, args, kwargs, tensors, is_on_device)
        if is_on_device:
            self._charge(traits, args, kwargs, tensors, result)
        return result

    def _result(self, op: Op, traits: Traits, args: Any, kwargs: Any, tensors: list[Any], is_on_device: bool) -> Any:
        name, values = traits.name, self.values
        is_factory = not tensors or name.endswith("_like") or name.startswith("new_")
        is_meta = kwargs["device"].type == "meta" if kwargs.get("device") else bool(tensors) and tensors[0].is_meta
        if is_meta or name == "_local_scalar_dense":
            return op(*args, **kwargs)
        if is_factory or not any(map(values.is_unknown, tensors)):
            if self._is_cheap(op, traits, args, kwargs, tensors, is_factory, is_on_device):
                return op(*args, **kwargs)
        elif all(_is_one_number(tensor) for tensor in tensors) and not could_outgrow(args, [], SMALL_BYTES):
            result = op(*args, **kwargs)  # so that a stand-in loss is finite, and passes the checks of a real one
            for tensor in [*tensors_in((result,)), *written_by(traits, args, kwargs)]:
                values.forget(tensor)
            return result
        return self._skip(op, traits, args, kwargs, tensors)

    def _is_cheap(
        self, op: Op, traits: Traits, args: Any, kwargs: Any, tensors: list[Any], is_factory: bool, is_on_device: bool
    ) -> bool:
        is_sized_by_a_number = is_factory and not tensors and traits.name in ("arange", "eye", "linspace")
        if traits.written or not (is_sized_by_a_number or could_outgrow(args, tensors, _ALWAYS_CHEAP_BYTES)):
            return True
        try:
            layouts = list(layouts_in(self.predictor.predict(op, args, kwargs)))
        except Exception:  # its shape depends on its values, which are known
            return True
        size_bytes = max((layout.bytes for layout in layouts), default=0)
        if size_bytes <= _ALWAYS_CHEAP_BYTES or not layouts[0].dtype.is_floating_point:
            return size_bytes <= (_LARGEST_DEVICE_BYTES if is_on_device else 8 * _LARGEST_HOST_BYTES)
        if is_factory and (is_on_device or _is_building_something()):
            return False
        if not is_on_device:
            return size_bytes <= _LARGEST_HOST_BYTES
        is_mask = any(tensor.dtype in _MASK_SOURCES for tensor in tensors)
        return size_bytes <= (_LARGEST_DEVICE_BYTES if is_mask else _LARGEST_DEVICE_FLOAT_BYTES)

    def _skip(self, op: Op, traits: Traits, args: Any, kwargs: Any, tensors: list[Any]) -> Any:
        name = traits.name
        for tensor in written_by(traits, args, kwargs):
            self.values.forget(tensor)
        if name in _ANSWERS:
            note_guess("branch")
            return _ANSWERS[name]
        if name in _INDEXING and not traits.written:
            args = (args[0], [part for index in args[1] for part in self._as_positions(index)], *args[2:])
        elif name == "nonzero":
            return self._at_most((args[0].numel(), args[0].dim()), torch.int64)
        elif name == "masked_select":
            return self._select(*args)
        if traits.written and traits.name.endswith("_") and "out" not in kwargs:
            return args[0] if simulation_api.schema_of(op).returns else None
        try:
            prediction = self.predictor.predict(op, args, kwargs)
        except Exception as error:
            if (
                isinstance(error, NotImplementedError)
                or "::" in name
                or name == "_grouped_mm"
                or _depends_on_values(op)
            ):
                self._give_up(f"{op.name()}, which has no shape rule{' without values' * _depends_on_values(op)}")
            raise
        return self._build(prediction, tensors, stand_in=name in ("all", "_is_all_true"))

    def _build(self, prediction: Any, tensors: list[Any], stand_in: bool) -> Any:
        if type(prediction) is Layout:
            is_number = prediction.bytes == prediction.dtype.itemsize
            return self.values.blank(prediction, int(is_number and (stand_in or prediction.dtype.is_floating_point)))
        if type(prediction) is Alias:
            return tensors[prediction.position]
        if type(prediction) in (list, tuple):
            return type(prediction)(self._build(part, tensors, stand_in) for part in prediction)
        return prediction

    def _count(self, mask: torch.Tensor) -> int:
        if not self.values.is_unknown(mask):
            return int(mask.count_nonzero())
        note_guess("size")
        return mask.numel()

    def _as_positions(self, index: torch.Tensor | None) -> list[torch.Tensor | None]:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        return [torch.empty(self._count(index), dtype=torch.int64, device="meta")] * index.dim()

    def _select(self, tensor: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        count = self._count(mask) * torch.broadcast_shapes(tensor.shape, mask.shape).numel() // max(1, mask.numel())
        return self.values.blank(Layout((count,), (1,), tensor.dtype, count * tensor.element_size()))

    def _at_most(self, size: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
        note_guess("size")
        return self.values.blank(Layout(size, (size[1], 1), dtype, size[0] * size[1] * dtype.itemsize))

    def _charge(self, traits: Traits, args: Any, kwargs: Any, tensors: list[Any], result: Any) -> None:
        ledger, name, written = self._ledger, traits.name, written_by(traits, args, kwargs)
        if name in _IN_PLACE_IN_BACKWARD and self._writes_into_first(args, result):
            return ledger.hand_over(args[0], result)
        sources, written_ids = self.samples.sources(tensors), set(map(id, written))
        for tensor in tensors_in((result,)):
            if id(tensor) not in written_ids or ledger.holds(tensor):
                ledger.is_per_sample = self.samples.judge(traits, tensors, sources, tensor)
                ledger.charge(tensor)
        sizes = workspaces.TEMPORARIES[name](*args) if name in workspaces.TEMPORARIES else []
        temporaries = [ledger.open_temporary(size_bytes) for size_bytes in sizes]
        ledger.is_per_sample = False
        if name in ("sum", "mean") and len(args) > 1:
            temporaries.append(ledger.open_temporary(workspaces.reduction_bytes(args[0], args[1], self._card)))
        if (
            name in workspaces.USES_CUBLAS
            and (thread := simulation_api.is_in_backward()) not in self._threads_with_cublas
        ):
            self._threads_with_cublas.add(thread)
            if workspace := ledger.open_temporary(workspaces.cublas_bytes(self._card)):
                workspace.request.role, workspace.request.module = "other", None
        for temporary in temporaries:
            ledger.close_temporary(temporary)
        if name == "convolution":
            ledger.note_feature("convolutions")
        elif name == "native_dropout":
            ledger.note_feature("fused dropout")
        elif name.startswith("_foreach"):
            ledger.note_feature("foreach kernels")
        elif "::" in name:
            ledger.note_feature(f"{name.partition('::')[0]} kernels")
        return None

    def _writes_into_first(self, args: Any, result: torch.Tensor) -> bool:
        """Autograd works in place where nobody else holds the gradient, but never under a dispatch mode."""
        first = args[0]
        if not simulation_api.is_in_backward() or torch.is_grad_enabled() or len(tensors_in(args)) < 2:
            return False
        storage = first.untyped_storage()
        is_alike = (first.shape, first.dtype, storage.nbytes()) == (result.shape, result.dtype, result.nbytes)
        return is_alike and self._ledger.charge_of(first) is not None and private_api.storage_users(storage) == 1


def _is_one_number(tensor: torch.Tensor) -> bool:
    return tensor.numel() == 1 and tensor.untyped_storage().nbytes() <= SMALL_BYTES


def _depends_on_values(op: Op) -> bool:
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags


def _is_building_something() -> bool:
    """Floats that a constructor makes are nearly always weights."""
    return any(frame.f_code.co_name == "__init__" for frame in frames_outward(sys._getframe(1)))
