"""Makes the CPU's autocast follow CUDA's lists of operators, from ATen/autocast_mode.h."""

# ruff: noqa: SIM905
import functools
from typing import Any

import torch

from oomwise._base.patching import Function, Patches
from oomwise._torch import simulation_api
from oomwise.simulate.ops import Op

_aten: Any = torch.ops.aten
_LOW_PRECISION_OPS = frozenset(
    """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
    cudnn_convolution cudnn_convolution_transpose prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm
    baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention scaled_dot_product_attention
    """.split()
)
_FLOAT32_RESULT_OPS = frozenset(
    ["prod", "softmax", "log_softmax", "cumprod", "cumsum", "linalg_vector_norm", "linalg_matrix_norm", "sum"]
)
_WIDEST_INPUT_OPS = frozenset(
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add".split()
)
_library = torch.library.Library("aten", "IMPL")
# Autocast keeps the cast of each weight until its outermost block ends.
_casts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}


def install(patches: Patches) -> None:
    """Overrides the CPU's autocast kernels. An operator that CUDA autocasts and no list here names runs in float32."""
    patches.wrap(torch, "clear_autocast_cache", _clear_casts)
    on_cpu, on_cuda = simulation_api.autocast_ops("cpu"), simulation_api.autocast_ops("cuda")
    with simulation_api.replacing_kernels():
        for full_name in on_cpu | on_cuda:
            namespace, _, qualified = full_name.partition("::")
            name, _, overload = qualified.partition(".")
            if namespace != "aten" or (name in _LOW_PRECISION_OPS and full_name in on_cpu):
                continue
            op = getattr(getattr(_aten, name), overload or "default")
            kernel = functools.partial(_run, op, name) if full_name in on_cuda else torch.library.fallthrough_kernel
            _library.impl(op, kernel, "AutocastCPU")


def _clear_casts(original: Function) -> None:
    _casts.clear()
    original()


def _is_eligible(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) in (list, tuple):
        return [_cast(part, dtype) for part in value]
    if not _is_eligible(value):
        return value
    is_weight = value.is_leaf and value.requires_grad and value.dtype == torch.float32 != dtype
    if not (is_weight and torch.is_autocast_cache_enabled()) or torch.is_inference_mode_enabled():
        return value.to(dtype)
    if id(value) not in _casts:
        _casts[id(value)] = value, value.to(dtype)
    return _casts[id(value)][1]


def _run(op: Op, name: str, /, *args: Any, **kwargs: Any) -> Any:
    lower = torch.get_autocast_dtype("cpu")
    with simulation_api.without_autocast():
        if name in _FLOAT32_RESULT_OPS:
            return _with_float_result(op, name, args, kwargs)
        is_wide = any(_is_eligible(value) and value.dtype == torch.float32 for value in args)
        dtype = lower if name in _LOW_PRECISION_OPS or (name in _WIDEST_INPUT_OPS and not is_wide) else torch.float32
        return op(*_cast(args, dtype), **kwargs)


def _with_float_result(op: Op, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _is_eligible(args[0]) or any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        return op(*args, **kwargs)
    if name.endswith("softmax"):
        if args[0].dtype == torch.float16:  # this kernel widens as it reads, but not from bfloat16
            return getattr(_aten, f"_{name}")(args[0], args[1], True)
        return op(args[0], args[1], torch.float32)
    return op(*args, **kwargs | {"dtype": torch.float32})
