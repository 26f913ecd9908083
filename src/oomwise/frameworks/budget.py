"""`oomwise.BudgetSampler`, with what each framework needs so as not to ignore it or shard it twice."""

import functools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, TypeVar

import torch

from oomwise._base.errors import OomwiseError
from oomwise._base.import_hooks import when_imported
from oomwise._base.patching import patch, shadowed
from oomwise.cures.batches.sampler import Sampler
from oomwise.probe.hooks import around
from oomwise.probe.user_frames import frames_outward

T = TypeVar("T")
_LOADER_OPTIONS = (
    "collate_fn",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


class BudgetSampler(Sampler):
    __doc__ = Sampler.__doc__

    @property
    def sampler(self) -> "BudgetSampler":
        """Lightning and Accelerate call `set_epoch` on a batch sampler's `sampler`."""
        return self

    def __iter__(self) -> Iterator[list[int]]:
        for frame in frames_outward(sys._getframe(1)):
            module = frame.f_globals.get("__name__", "")
            if module.startswith("sentence_transformers.") and frame.f_code.co_name == "fit":
                raise OomwiseError(
                    "sentence-transformers' fit() forms its own batches, and would ignore the budget: "
                    "use sampler.attach(SentenceTransformerTrainer(...))"
                )
        return super().__iter__()

    def attach(self, trainer: T) -> T:
        """Have a Hugging Face or sentence-transformers Trainer take its training batches from here."""
        dataset = getattr(trainer, "train_dataset", None)
        if not hasattr(trainer, "get_train_dataloader") or not hasattr(dataset, "__len__") or isinstance(dataset, dict):
            raise OomwiseError("attach() needs a Trainer with one train_dataset of known length: or use a DataLoader")
        if len(dataset) != len(self._table):  # type: ignore[arg-type]
            counts = f"{len(self._table):,} lengths for {len(dataset):,} samples"  # type: ignore[arg-type]
            raise OomwiseError(f"there are {counts}: take the lengths from trainer.train_dataset")
        vars(trainer)["get_train_dataloader"] = functools.partial(self._train_dataloader, trainer)
        return trainer

    def _train_dataloader(self, trainer: Any) -> Any:
        prepare = trainer.accelerator.prepare

        def prepare_with_budget(loader: Any) -> Any:
            options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
            return prepare(torch.utils.data.DataLoader(loader.dataset, batch_sampler=self, **options))

        with shadowed(trainer.accelerator, "prepare", prepare_with_budget):
            return type(trainer).get_train_dataloader(trainer)


def _shard_made(_: object, shard: Any, *__: object) -> None:
    """Accelerate would take every nth batch of a rank's share, and repeat some to even the ranks out."""
    sampler = shard.batch_sampler
    if isinstance(sampler, BudgetSampler):
        sampler._ranks = shard.process_index, shard.num_processes
        shard.process_index, shard.num_processes, shard.sampler = 0, 1, sampler


def _integrate(data_loader: ModuleType) -> None:
    patch(data_loader.BatchSamplerShard, "__init__", around(after=_shard_made))


when_imported("accelerate.data_loader", _integrate)
