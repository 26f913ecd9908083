"""Picks the kernels that PyTorch would pick on CUDA, where they keep other tensors than the CPU's do."""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from oomwise._base.patching import Function
from oomwise._torch import simulation_api
from oomwise.evidence.cards import Card
from oomwise.simulate.fit.shapes_engine.device import RehearsalDevice
from oomwise.simulate.ops import Op, tensors_in

_aten: Any = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 8
_LARGEST_FLASH_HEAD = 256
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class CudaKernels:
    def __init__(self, device: RehearsalDevice, card: Card, give_up: Callable[[str], NoReturn]) -> None:
        self._device, self._card = device, card
        self._library = torch.library.Library("aten", "IMPL")
        self.choices: dict[Op, Function] = {
            _aten.dropout.default: self._dropout,
            _aten.scaled_dot_product_attention.default: self._attention,
        }
        if hasattr(_aten, "_fused_rms_norm_backward"):
            self.choices[_aten.rms_norm.default] = self._rms_norm
        for name in _RECURRENT:
            reason = f"cuDNN's {name} kernel, whose memory use only cuDNN knows"
            for op in (getattr(_aten, name).input, getattr(_aten, name).data):
                self.choices[op] = lambda *_, reason=reason: give_up(reason)

    def install(self) -> None:
        """Overrides these composite operators, before autograd can decompose them."""
        with simulation_api.replacing_kernels():
            for op in self.choices:
                self._library.impl(op, functools.partial(self.run, op), "AutogradCPU")

    def run(self, op: Op, /, *args: Any, **kwargs: Any) -> Any:
        is_on_device = op in self.choices and any(map(self._device.holds, tensors_in(args[:1])))
        result = self.choices[op](*args, **kwargs) if is_on_device else None
        return simulation_api.decompose(op, *args, **kwargs) if result is None else result

    def _dropout(self, tensor: torch.Tensor, probability: float, is_training: bool) -> Any:
        """Uses the fused kernel, whose mask has one byte for each element. The CPU's mask is made of floats."""
        is_fused = is_training and 0 < probability < 1 and tensor.numel()
        return _aten.native_dropout(tensor, probability, True)[0] if is_fused else None

    def _rms_norm(self, tensor: torch.Tensor, shape: list[int], weight: Any = None, eps: Any = None) -> Any:
        is_fused = weight is None or weight.dtype == tensor.dtype
        return _aten._fused_rms_norm(tensor, shape, weight, eps)[0] if is_fused else None

    def _attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None = None,
        dropout: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        """Picks flash, memory-efficient or unfused attention, by dtype, mask, head size and card."""
        parts, backends = (query, key, value), torch.backends.cuda
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, query.new_zeros(()), query.new_full((), -math.inf))
        is_fusable = all(part.dim() == 4 and part.stride(-1) == 1 and part.shape[0] == len(query) for part in parts)
        is_half, head = query.dtype in _HALVES, query.shape[-1]
        has_same_heads = is_fusable and query.shape[1] == key.shape[1] == value.shape[1]
        if (
            backends.flash_sdp_enabled()
            and (has_same_heads or (is_fusable and enable_gqa))
            and is_half
            and mask is None
            and self._card.major >= 8
            and head == value.shape[-1] <= _LARGEST_FLASH_HEAD
            and not (is_causal and query.shape[2] != key.shape[2])
        ):
            padded = map(_aligned, parts)
            return _aten._scaled_dot_product_flash_attention(*padded, dropout, is_causal, scale=scale)[0][..., :head]
        if (
            backends.mem_efficient_sdp_enabled()
            and has_same_heads
            and (is_half or query.dtype == torch.float32)
            and (query.dtype != torch.bfloat16 or self._card.major >= 8)
            and all(part.shape[-1] * part.element_size() % 16 == 0 for part in parts)
        ):
            if mask is not None:
                mask = _aligned(mask)[..., : key.shape[2]].expand(*query.shape[:3], key.shape[2])
            keeps_sums = torch.is_grad_enabled() and any(part.requires_grad for part in parts)
            options = (mask, keeps_sums, dropout, is_causal)
            return _aten._scaled_dot_product_efficient_attention(*parts, *options, scale=scale)[0]
        unfused = _aten._scaled_dot_product_attention_math
        return unfused(*parts, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    missing = -tensor.shape[-1] % _ALIGNMENT
    return torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor
