"""transformers and PEFT save weights under other names than a model's own."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

WRAPPER_NAMES = ("module", "_orig_mod")


class Naming(NamedTuple):
    """The model's tensors by their names in a file, and what loads a state dict that has those names."""

    live: dict[str, Any]
    finish: Callable[[dict[str, Any]], object] | None


def naming_of(model: torch.nn.Module, saved: Mapping[str, Any]) -> Naming | None:
    inner: Any = model
    while wrapped := [child for name, child in inner.named_children() if name in WRAPPER_NAMES]:
        inner = wrapped[0]
    if type(inner).__module__.startswith("peft.") and hasattr(inner, "peft_config"):
        peft = sys.modules["peft"]
        adapter = inner.active_adapters[0] if isinstance(inner.active_adapters, list) else "default"
        live = peft.get_peft_model_state_dict(inner, adapter_name=adapter, save_embedding_layers=False)
        live |= {name: tensor for name, tensor in inner.state_dict().items() if name in saved}
        return Naming(live, lambda state: peft.set_peft_model_state_dict(inner, state, adapter_name=adapter))
    revert = getattr(sys.modules.get("transformers.core_model_loading"), "revert_weight_conversion", None)
    if revert and hasattr(inner, "save_pretrained"):
        return Naming(revert(inner, inner.state_dict()), None)
    return None
