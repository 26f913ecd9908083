"""Streams weights into a live model."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import torch

from oomwise._errors import OomwiseError
from oomwise.diagnose.wording import describe_shape
from oomwise.prevent.checkpoints.contents import read_all
from oomwise.prevent.checkpoints.stored import Store
from oomwise.probe import torch_private

_WRAPPER_NAMES = ("module", "_orig_mod")
_MOST_NAMED = 3


def plan(
    store: Store, label: str, model: torch.nn.Module, saved: Mapping[str, Any], strict: bool
) -> Callable[[], None]:
    """Checks the names and shapes, and returns what does the loading."""
    live = model.state_dict()
    matched, unknown = _match(saved, live)
    adapted = _peft_model_in(model) if unknown else None
    if adapted is not None:
        from peft import get_peft_model_state_dict, set_peft_model_state_dict

        adapter = adapted.active_adapters[0] if isinstance(adapted.active_adapters, list) else "default"
        live = get_peft_model_state_dict(adapted, adapter_name=adapter, save_embedding_layers=False)
        live |= {name: tensor for name, tensor in adapted.state_dict().items() if name in saved}
        matched, unknown = _match(saved, live)
    _check(label, live, matched, unknown, strict)

    def load() -> None:
        state = fill(store, model, live, matched)
        if adapted is not None:
            set_peft_model_state_dict(adapted, state, adapter_name=adapter)
        else:
            torch_private.copy_versions(saved if matched.keys() == saved.keys() else live, state)
            model.load_state_dict(state, strict=False)

    return load


def fill(store: Store, model: torch.nn.Module, live: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Reads each weight into its place. `load_state_dict` then runs its hooks, and copies each tensor onto itself."""
    own = {_identity(tensor) for tensor in (*model.parameters(), *model.buffers())} - {None}
    state = collections.OrderedDict[str, Any]()
    for name, value in saved.items():
        target = live.get(name)
        if store.holds(value) and _identity(target) in own and target is not None and target.shape == value.shape:
            store.copy(value, target)
            state[name] = target
        else:
            state[name] = read_all(store, value)
    return state


def _identity(tensor: Any) -> tuple[object, ...] | None:
    """The same for tied weights."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided or tensor.is_meta:
        return None
    return torch_private.storage_key_of(tensor), tensor.storage_offset(), tensor.shape


def _plain(name: object) -> str:
    return ".".join(part for part in str(name).split(".") if part not in _WRAPPER_NAMES)


def _match(saved: Mapping[str, Any], live: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The saved values under the live model's names, and the names that it does not have."""
    if saved.keys() <= live.keys():
        return dict(saved), []
    by_plain_name = collections.defaultdict(list)
    for name in live:
        by_plain_name[_plain(name)].append(name)
    matched, unknown = {}, []
    for name, value in saved.items():
        if candidates := by_plain_name[_plain(name)]:
            matched[candidates.pop(0)] = value
        else:
            unknown.append(name)
    return matched, unknown


def _peft_model_in(model: torch.nn.Module) -> Any:
    for name, module in model.named_modules():
        if not _plain(name) and type(module).__module__.startswith("peft.") and hasattr(module, "peft_config"):
            return module
    return None


def _check(label: str, live: Mapping[str, Any], matched: dict[str, Any], unknown: list[str], strict: bool) -> None:
    loaded = {_identity(live[name]) for name in matched} - {None}
    missing = [name for name in live if name not in matched and _identity(live[name]) not in loaded]
    missing = [name for name in missing if not name.endswith("num_batches_tracked")]  # old files lack it
    if (strict and (missing or unknown)) or (live and not matched):
        parts = [f"lacks {_some(missing)}"] * bool(missing) + [f"has no place for {_some(unknown)}"] * bool(unknown)
        problem = " and the model ".join(parts) if missing else f"does not fit: the model {parts[0]}"
        raise OomwiseError(
            f"{label} {problem}. Nothing was changed: build the same model, or pass the options {{'strict': False}}"
        )
    for name, value in matched.items():
        target = live[name]
        if not isinstance(target, torch.Tensor) or torch.nn.parameter.is_lazy(target):
            continue
        if target.is_meta:
            raise OomwiseError(f"the model's {name} is on the meta device: call model.to_empty(device=...) first")
        if not isinstance(value, torch.Tensor) or (value.shape != target.shape and value.numel() + target.dim() != 1):
            found = describe_shape(list(value.shape)) if isinstance(value, torch.Tensor) else type(value).__name__
            raise OomwiseError(
                f"{label} has {name} as {found}, and the model as {describe_shape(list(target.shape))}. "
                "Nothing was changed: build the model with the sizes that it was saved with"
            )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(str, names[:_MOST_NAMED])) + more
