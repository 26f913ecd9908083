"""Runs each operator on shapes alone, unless its inputs are known and it is cheap to compute."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from oomwise._base.sizes import MIB
from oomwise._torch import private_api, simulation_api
from oomwise.evidence.cards import Card
from oomwise.probe.user_frames import frames_outward
from oomwise.simulate.dispatch import DeviceMode, may_exceed
from oomwise.simulate.fit import workspaces
from oomwise.simulate.fit.allocations import BatchScaling, RehearsalDevice
from oomwise.simulate.fit.kernels import CudaKernels
from oomwise.simulate.fit.values import SMALL_BYTES, UnknownValues, note_guess
from oomwise.simulate.ops import Alias, Op, OpInfo, TensorLayout, layouts_in, tensors_in, written_by

_ALWAYS_CHEAP_BYTES = 16 * 1024
_LARGEST_HOST_BYTES = 256 * MIB
_LARGEST_DEVICE_BYTES = 160 * MIB
_LARGEST_DEVICE_FLOAT_BYTES = 4 * MIB
_MASK_SOURCES = (torch.bool, torch.int64, torch.int32)
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_IN_PLACE_IN_BACKWARD = ("add", "scatter", "scatter_add", "index_put", "index_add", "masked_scatter", "put")
_GUESSED_RESULTS = {"equal": False, "allclose": False}
_FEATURES = {"convolution": "convolutions", "native_dropout": "fused dropout"}


class ShapeOnlyMode(DeviceMode):
    device: RehearsalDevice

    def __init__(self, device: RehearsalDevice, card: Card, give_up: Callable[[str], NoReturn]) -> None:
        super().__init__(device)
        self.values, self.scaling, self.kernels = (
            UnknownValues(),
            BatchScaling(device),
            CudaKernels(device, card, give_up),
        )
        self._card, self._give_up = card, give_up
        self._threads_with_cublas: set[bool] = set()

    def decompose(self, op: Op, args: Any, kwargs: Any) -> Any:
        return self.kernels.run(op, *args, **kwargs)

    def run(self, op: Op, info: OpInfo, args: Any, kwargs: Any, tensors: list[Any], is_on_device: bool) -> Any:
        if is_on_device and (info.name.startswith("c10d") or any(one.layout is not torch.strided for one in tensors)):
            self._give_up(f"{op.name()}, but `fit` cannot model collectives or sparse tensors")
        result = self._result(op, info, args, kwargs, tensors, is_on_device)
        if is_on_device:
            self._allocate_outputs(info, args, kwargs, tensors, result)
        return result

    def _result(self, op: Op, info: OpInfo, args: Any, kwargs: Any, tensors: list[Any], is_on_device: bool) -> Any:
        name, values = info.name, self.values
        is_factory = not tensors or name.endswith("_like") or name.startswith("new_")
        is_meta = kwargs["device"].type == "meta" if kwargs.get("device") else bool(tensors) and tensors[0].is_meta
        if is_meta or name == "_local_scalar_dense":
            return op(*args, **kwargs)
        if is_factory or not any(map(values.is_unknown, tensors)):
            if self._is_cheap(op, info, args, kwargs, tensors, is_factory, is_on_device):
                return op(*args, **kwargs)
        elif all(_is_one_number(tensor) for tensor in tensors) and not may_exceed(args, [], SMALL_BYTES):
            result = op(*args, **kwargs)  # so that the placeholder loss is finite, and passes the script's checks
            for tensor in [*tensors_in((result,)), *written_by(info, args, kwargs)]:
                values.mark_unknown(tensor)
            return result
        return self._skip(op, info, args, kwargs, tensors)

    def _is_cheap(
        self, op: Op, info: OpInfo, args: Any, kwargs: Any, tensors: list[Any], is_factory: bool, is_on_device: bool
    ) -> bool:
        is_sized_by_a_number = is_factory and not tensors and info.name in ("arange", "eye", "linspace")
        if info.written or not (is_sized_by_a_number or may_exceed(args, tensors, _ALWAYS_CHEAP_BYTES)):
            return True
        try:
            layouts = list(layouts_in(self.predictor.predict(op, args, kwargs)))
        except Exception:  # its shape depends on its values, which are known
            return True
        size_bytes = max((layout.bytes for layout in layouts), default=0)
        if size_bytes <= _ALWAYS_CHEAP_BYTES or not layouts[0].dtype.is_floating_point:
            return size_bytes <= (_LARGEST_DEVICE_BYTES if is_on_device else 8 * _LARGEST_HOST_BYTES)
        if is_factory and (is_on_device or _is_in_constructor()):
            return False
        if not is_on_device:
            return size_bytes <= _LARGEST_HOST_BYTES
        is_mask = any(tensor.dtype in _MASK_SOURCES for tensor in tensors)
        return size_bytes <= (_LARGEST_DEVICE_BYTES if is_mask else _LARGEST_DEVICE_FLOAT_BYTES)

    def _skip(self, op: Op, info: OpInfo, args: Any, kwargs: Any, tensors: list[Any]) -> Any:
        """Returns placeholders in the shape of the operator's result, without running it."""
        name = info.name
        for tensor in written_by(info, args, kwargs):
            self.values.mark_unknown(tensor)
        if name in _GUESSED_RESULTS:
            note_guess("branch")
            return _GUESSED_RESULTS[name]
        if name in _INDEXING and not info.written:
            args = (args[0], [part for index in args[1] for part in self._as_positions(index)], *args[2:])
        elif name == "nonzero":
            return self._at_most((args[0].numel(), args[0].dim()), torch.int64)
        elif name == "masked_select":
            return self._select(*args)
        if info.written and info.name.endswith("_") and "out" not in kwargs:
            return args[0] if simulation_api.schema_of(op).returns else None
        try:
            prediction = self.predictor.predict(op, args, kwargs)
        except Exception as error:
            if _depends_on_values(op):
                self._give_up(f"{op.name()}, whose result depends on values that `fit` does not compute")
            if isinstance(error, NotImplementedError) or "::" in name or name == "_grouped_mm":
                self._give_up(f"{op.name()}, whose output shape PyTorch cannot work out without running it")
            raise
        return self._build(prediction, tensors, is_true=name in ("all", "_is_all_true"))

    def _build(self, prediction: Any, tensors: list[Any], is_true: bool) -> Any:
        if type(prediction) is TensorLayout:
            is_number = prediction.bytes == prediction.dtype.itemsize
            return self.values.placeholder(
                prediction, int(is_number and (is_true or prediction.dtype.is_floating_point))
            )
        if type(prediction) is Alias:
            return tensors[prediction.position]
        if type(prediction) in (list, tuple):
            return type(prediction)(self._build(part, tensors, is_true) for part in prediction)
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
        return self.values.placeholder(TensorLayout((count,), (1,), tensor.dtype, count * tensor.element_size()))

    def _at_most(self, size: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
        note_guess("size")
        return self.values.placeholder(TensorLayout(size, (size[1], 1), dtype, size[0] * size[1] * dtype.itemsize))

    def _allocate_outputs(self, info: OpInfo, args: Any, kwargs: Any, tensors: list[Any], result: Any) -> None:
        device, name, written = self.device, info.name, written_by(info, args, kwargs)
        if name in _IN_PLACE_IN_BACKWARD and self._writes_into_first(args, result):
            return device.reuse_allocation(args[0], result)
        sources, written_ids = self.scaling.sources(tensors), set(map(id, written))
        for tensor in tensors_in((result,)):
            if id(tensor) not in written_ids or device.holds(tensor):
                device.is_per_sample = self.scaling.grows_with_batch(info, tensors, sources, tensor)
                device.place(tensor)
        sizes = workspaces.TEMPORARIES[name](*args) if name in workspaces.TEMPORARIES else []
        temporaries = [device.allocate(size_bytes) for size_bytes in sizes]
        device.is_per_sample = False
        if name in ("sum", "mean") and len(args) > 1:
            temporaries.append(device.allocate(workspaces.reduction_bytes(args[0], args[1], self._card)))
        # cuBLAS keeps a workspace for each thread, and on CUDA the backward pass has a thread of its own.
        if name in workspaces.USES_CUBLAS and simulation_api.is_in_backward() not in self._threads_with_cublas:
            self._threads_with_cublas.add(simulation_api.is_in_backward())
            if workspace := device.allocate(workspaces.cublas_bytes(self._card)):
                workspace.request.role, workspace.request.module = "other", None
        for temporary in temporaries:
            device.free(temporary)
        if name in _FEATURES:
            device.note_feature(_FEATURES[name])
        elif name.startswith("_foreach"):
            device.note_feature("foreach kernels")
        elif "::" in name:
            device.note_feature(f"{name.partition('::')[0]} kernels")
        return None

    def _writes_into_first(self, args: Any, result: torch.Tensor) -> bool:
        """Returns whether autograd would reuse the gradient in place, which it never does under a dispatch mode."""
        first = args[0]
        if not simulation_api.is_in_backward() or torch.is_grad_enabled() or len(tensors_in(args)) < 2:
            return False
        storage = first.untyped_storage()
        is_alike = (first.shape, first.dtype, storage.nbytes()) == (result.shape, result.dtype, result.nbytes)
        return is_alike and self.device.allocation_of(first) is not None and private_api.storage_users(storage) == 1


def _is_one_number(tensor: torch.Tensor) -> bool:
    return tensor.numel() == 1 and tensor.untyped_storage().nbytes() <= SMALL_BYTES


def _depends_on_values(op: Op) -> bool:
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags


def _is_in_constructor() -> bool:
    """Returns whether an `__init__` is running. The floats that a constructor makes are nearly always weights."""
    return any(frame.f_code.co_name == "__init__" for frame in frames_outward(sys._getframe(1)))
