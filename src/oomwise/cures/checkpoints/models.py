"""Streams weights into a live model."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from oomwise._base.errors import OomwiseError
from oomwise._base.wording import describe_shape
from oomwise._torch import private_api
from oomwise.cures.checkpoints import hugging_face
from oomwise.cures.checkpoints.contents import read_all
from oomwise.cures.checkpoints.stored import Store

_MOST_NAMED = 3


def plan(
    store: Store, label: str, model: torch.nn.Module, saved: Mapping[str, Any], strict: bool
) -> Callable[[], None]:
    """Checks the names and shapes, and returns what does the loading."""
    live, own_ways = model.state_dict(), _prefixes_with_own_loading(model)
    matched, unknown = _match(saved, live)
    if unknown and (naming := hugging_face.naming_of(model, saved)):
        renamed, still_unknown = _match(saved, naming.live)
        if len(still_unknown) < len(unknown):
            _check(label, naming.live, renamed, still_unknown, strict)
            return _plan_renamed(store, label, model, naming, renamed)
    # A module that renames or resizes as it loads can be checked only by loading.
    checked = {name: value for name, value in live.items() if not name.startswith(own_ways)}
    passed_on = {name: saved[name] for name in unknown if str(name).startswith(own_ways)}
    unknown = [name for name in unknown if name not in passed_on]
    tied = _tied_to(matched, live)
    _check(label, checked, {name: matched[name] for name in matched if name in checked}, unknown, strict, tied)

    def load() -> None:
        state = fill(store, model, live, matched | passed_on)
        private_api.copy_versions(saved if state.keys() == saved.keys() else live, state)
        result = model.load_state_dict(state, strict=False)
        missing = [name for name in getattr(result, "missing_keys", ()) if name not in tied]
        if strict and (left := [*missing, *getattr(result, "unexpected_keys", ())]):
            raise OomwiseError(
                f"the model did not load {_some(left)} of {label}, and is now partly loaded: build it anew"
            )

    return load


def _plan_renamed(
    store: Store, label: str, model: torch.nn.Module, naming: hugging_face.Naming, saved: dict[str, Any]
) -> Callable[[], None]:
    own = set(map(private_api.storage_key_of, (*model.parameters(), *model.buffers())))
    if naming.finish is None and any(private_api.storage_key_of(naming.live[name]) not in own for name in saved):
        raise OomwiseError(f"{label} has weights that must be converted. Nothing was changed: use from_pretrained")

    def load() -> None:
        if naming.finish is not None:
            naming.finish(fill(store, model, naming.live, saved))
        else:
            for name, value in saved.items():
                store.copy(value, naming.live[name])

    return load


def _prefixes_with_own_loading(model: torch.nn.Module) -> tuple[str, ...]:
    return tuple(f"{name}.".lstrip(".") for name, one in model.named_modules() if private_api.has_own_loading(one))


def _tied_to(names: Iterable[str], live: Mapping[str, Any]) -> set[str]:
    loaded = {_identity(live[name]) for name in names} - {None}
    return {name for name, value in live.items() if _identity(value) in loaded}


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
    return private_api.storage_key_of(tensor), tensor.storage_offset(), tensor.shape


def _plain(name: object) -> str:
    return ".".join(part for part in str(name).split(".") if part not in hugging_face.WRAPPER_NAMES)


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


def _check(
    label: str,
    live: Mapping[str, Any],
    matched: dict[str, Any],
    unknown: list[str],
    strict: bool,
    tied: set[str] | None = None,
) -> None:
    tied = _tied_to(matched, live) if tied is None else tied
    missing = [name for name in live if name not in matched and name not in tied]
    missing = [name for name in missing if not name.endswith("num_batches_tracked")]  # old files lack it
    if (missing or unknown) and (strict or not matched):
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
