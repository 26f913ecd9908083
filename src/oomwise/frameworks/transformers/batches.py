"""Makes a Trainer take its training batches from a `BudgetSampler`."""

from typing import Any

from torch.utils.data import DataLoader

from oomwise._base.patching import patched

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


def train_dataloader(trainer: Any, batch_sampler: Any) -> Any:
    """Returns the loader that the trainer would build, with this batch sampler in place of its own."""
    prepare = trainer.accelerator.prepare

    def prepare_with_sampler(loader: Any) -> Any:
        options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
        return prepare(DataLoader(loader.dataset, batch_sampler=batch_sampler, **options))

    with patched(trainer.accelerator, "prepare", prepare_with_sampler):
        return type(trainer).get_train_dataloader(trainer)
