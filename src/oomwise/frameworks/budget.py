"""`oomwise.BudgetSampler`: the plain sampler, made safe to hand to a framework."""

import functools
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

from oomwise import frameworks
from oomwise._base.errors import OomwiseError
from oomwise.cures.batches.sampler import BudgetBatchSampler
from oomwise.frameworks.transformers.batches import train_dataloader
from oomwise.probe.user_frames import frames_outward

T = TypeVar("T")


class BudgetSampler(BudgetBatchSampler):
    __doc__ = BudgetBatchSampler.__doc__

    @property
    def sampler(self) -> "BudgetSampler":
        """This sampler, since Lightning and Accelerate call `set_epoch` on a batch sampler's `sampler`."""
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
        """Makes a Hugging Face or sentence-transformers Trainer train on this sampler's batches, and returns it."""
        dataset: Any = getattr(trainer, "train_dataset", None)
        if not hasattr(trainer, "get_train_dataloader") or not hasattr(dataset, "__len__") or isinstance(dataset, dict):
            raise OomwiseError(
                "attach() needs a Trainer with one train_dataset of known length: "
                "for anything else, use DataLoader(dataset, batch_sampler=sampler)"
            )
        if len(dataset) != len(self._table):
            raise OomwiseError(
                f"the sampler has {len(self._table):,} lengths for {len(dataset):,} samples: "
                "take the lengths from trainer.train_dataset"
            )
        vars(trainer)["get_train_dataloader"] = functools.partial(self._train_dataloader, trainer)
        return trainer

    def _train_dataloader(self, trainer: Any) -> Any:
        return train_dataloader(trainer, self)  # pickled trainers name this method


frameworks.enable(frameworks.BUDGET, BudgetSampler)
