"""Streams a checkpoint's files into place when a protected Trainer resumes. The rest of resuming is Trainer's."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from oomwise._base.patching import Function, Patches, patch
from oomwise._torch import private_api
from oomwise.cures.checkpoints import model_state, optimizer_state
from oomwise.cures.checkpoints.lazy_tensors import LazyTensors
from oomwise.cures.checkpoints.reader import CheckpointReader
from oomwise.frameworks.common.protection_state import protection_of

# The modules through which Trainer reads weights, and their names for the reader.
_READERS = (("torch", "load"), ("safetensors.torch", "load_file"), ("transformers.trainer_utils", "safe_load_file"))


def install(trainer_class: type, why_unsupported: Callable[[Any], object]) -> None:
    def wrap(
        prefixes: tuple[str, ...], what: str, place: Function, can_place: Callable[[Any], bool], original: Function
    ) -> Function:
        def load(trainer: Any, checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
            protection = protection_of(trainer)
            if protection is None or checkpoint is None or why_unsupported(trainer) or not can_place(trainer):
                return original(trainer, checkpoint, *args, **kwargs)
            with _streaming(checkpoint, prefixes, functools.partial(place, trainer, *args, **kwargs)) as streamed:
                result = original(trainer, checkpoint, *args, **kwargs)
            if streamed:
                protection.say_once(f"streamed {what} from {checkpoint}, with no second copy in memory")
            return result

        return load

    weights = functools.partial(wrap, ("model", "pytorch_model"), "the weights", _place_weights, lambda _: True)
    patch(trainer_class, "_load_from_checkpoint", weights)
    state = functools.partial(wrap, ("optimizer",), "the optimizer's state", _place_state, _can_place_state)
    patch(trainer_class, "_load_optimizer_and_scheduler", state)


def _place_weights(
    trainer: Any, model: Any = None, *, store: LazyTensors, saved: Mapping[str, Any], device: Any
) -> Any:
    model = trainer.model if model is None else model
    state = model_state.stream_weights(store, model, model.state_dict(), saved)
    private_api.copy_versions(saved, state)
    return state


def _can_place_state(trainer: Any) -> bool:
    """An optimizer with its own loading, such as those of bitsandbytes, decides itself what it keeps and where."""
    return optimizer_state.uses_torch_loading(trainer.optimizer)


def _place_state(trainer: Any, *, store: LazyTensors, saved: Any, device: Any) -> Any:
    return optimizer_state.stream_state(store, trainer.optimizer, saved, device)


@contextlib.contextmanager
def _streaming(folder: str, prefixes: tuple[str, ...], place: Function) -> Iterator[list[Path]]:
    """Within the block, reads the folder's files with these prefixes through `place`. Yields the files so read."""
    streamed: list[Path] = []

    def read(original: Function, source: Any, *args: Any, **kwargs: Any) -> Any:
        path = Path(source) if isinstance(source, (str, os.PathLike)) else None
        if path is None or path.parent != Path(folder) or not path.name.startswith(prefixes):
            return original(source, *args, **kwargs)
        with LazyTensors() as store:
            try:
                saved = CheckpointReader(store, path, weights_only=True).entries
            except Exception:  # Trainer's own reader says what is wrong, or can read it after all
                return original(source, *args, **kwargs)
            streamed.append(path)
            return place(store=store, saved=saved, device=kwargs.get("map_location", "cpu"))

    with Patches() as patches:
        for module, name in ((sys.modules.get(module), name) for module, name in _READERS):
            if hasattr(module, name):
                patches.set(module, name, functools.partial(read, getattr(module, name)))
        yield streamed
