"""Gives the sizes of the scratch memory that CUDA's kernels allocate and no operator returns."""

import math
import os
import re
from collections.abc import Callable
from typing import Any

import torch

from oomwise._base.sizes import KIB, MIB
from oomwise.evidence.cards import Card

_CUBLAS_BYTES = 2 * 4096 * KIB + 8 * 16 * KIB
_LARGE_CUBLAS_BYTES = 32 * MIB
_FLOAT_BYTES = 4
_WARP_THREADS = 32
_BLOCK_THREADS = 512
_VALUES_PER_THREAD = (16, 256)


def cublas_bytes(card: Card) -> int:
    if chunks := re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")):
        return sum(int(size_kib) * KIB * int(count) for size_kib, count in chunks)
    return _LARGE_CUBLAS_BYTES if card.major >= 9 else _CUBLAS_BYTES


def reduction_bytes(tensor: torch.Tensor, dimensions: list[int] | None, card: Card) -> int:
    """Returns the buffer that thread blocks share to sum many rows, as for a bias's gradient (Reduce.cuh)."""
    leading = sorted(dimension % max(1, tensor.dim()) for dimension in dimensions or ())
    outputs = math.prod(tensor.shape[len(leading) :])
    if leading != list(range(len(leading))) or not leading or outputs < 2 or not tensor.is_contiguous():
        return 0
    vector = math.gcd(outputs, 4)
    width = min(_WARP_THREADS, 1 << (outputs // vector).bit_length() - 1)
    threads, blocks = _BLOCK_THREADS // vector, math.ceil(outputs / vector / width)
    values, (fewest, most) = math.ceil(tensor.numel() // outputs / (threads // width)), _VALUES_PER_THREAD
    room = card.multi_processor_count * (card.max_threads_per_multi_processor // threads)
    if values < most or blocks > room:
        return 0
    parts = max(min(math.ceil(room / blocks), math.ceil(values / fewest)), math.ceil(values / most))
    return _FLOAT_BYTES * outputs * parts * width * vector if parts > 1 else 0


def _copies(*tensors: Any) -> list[int]:
    """Returns the sizes of the copies made by a kernel that needs contiguous arguments."""
    return [tensor.nbytes for tensor in tensors if tensor is not None and not tensor.is_contiguous()]


def _matrix_copies(*matrices: torch.Tensor) -> list[int]:
    """Returns the sizes of the matrices that cuBLAS must copy, as neither their rows nor columns are contiguous."""

    def is_usable(matrix: torch.Tensor) -> bool:
        (rows, columns), (row_step, column_step) = matrix.shape[-2:], matrix.stride()[-2:]
        by_rows = (column_step == 1 or columns == 1) and (row_step >= columns or rows == 1)
        return by_rows or ((row_step == 1 or rows == 1) and (column_step >= rows or columns == 1))

    return [matrix.nbytes for matrix in matrices if not is_usable(matrix)]


def _attention_backward(_: torch.Tensor, query: torch.Tensor, *__: Any) -> list[int]:
    """Returns the sizes of a float32 sum for the query's gradient, and of one number for each of its rows."""
    return [query.numel() * _FLOAT_BYTES, query.numel() // query.shape[-1] * _FLOAT_BYTES]


def _convolution_copies(*tensors: torch.Tensor) -> list[int]:
    is_channels_last = any(one.dim() == 4 and not one.is_contiguous() and one.stride(1) == 1 for one in tensors)
    return [] if is_channels_last else _copies(*tensors)


TEMPORARIES: dict[str, Callable[..., list[int]]] = {
    "mm": lambda left, right, *_: _matrix_copies(left, right),
    "bmm": lambda left, right, *_: _matrix_copies(left, right),
    "addmm": lambda _, left, right, *__: _matrix_copies(left, right),
    "baddbmm": lambda _, left, right, *__: _matrix_copies(left, right),
    "_softmax": lambda tensor, *_: _copies(tensor),
    "_log_softmax": lambda tensor, *_: _copies(tensor),
    "_softmax_backward_data": lambda gradient, *_: [gradient.nbytes, *_copies(gradient)],
    "_log_softmax_backward_data": lambda gradient, *_: _copies(gradient),
    "native_layer_norm": lambda tensor, *_: _copies(tensor),
    "native_layer_norm_backward": lambda gradient, tensor, *_: _copies(gradient, tensor),
    "embedding_dense_backward": lambda gradient, *_: _copies(gradient),
    "convolution": lambda tensor, weight, *_: _convolution_copies(tensor, weight),
    "convolution_backward": lambda gradient, tensor, weight, *_: _convolution_copies(gradient, tensor, weight),
    "bitsandbytes::gemm_4bit": lambda rows, _, shape, *__: [
        math.prod(shape) * rows.element_size()
    ],  # dequantized weights
    "_scaled_dot_product_flash_attention_backward": _attention_backward,
    "_scaled_dot_product_efficient_attention_backward": _attention_backward,
}
