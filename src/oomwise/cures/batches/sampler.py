"""The part of `oomwise.BudgetSampler` that knows no framework."""

import itertools
import sys
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from oomwise._base.errors import OomwiseError
from oomwise._base.sizes import format_size, parse_size
from oomwise._torch import private_api
from oomwise.cures.batches import costs, plan
from oomwise.cures.batches.lengths import check_each_fits, read_lengths
from oomwise.cures.guard.distributed import has_process_group
from oomwise.probe.user_frames import frames_outward

# `costliest_first` covers two steps, since the optimizer's state exists only from the second.
_COSTLIEST_STEPS = 2
# Frameworks wrap a batch sampler in others.
_MOST_WRAPPERS = 4


class BudgetBatchSampler(torch.utils.data.Sampler[list[int]]):
    """Yields shuffled batches that each stay under a budget. Give it to a DataLoader as `batch_sampler=`.

    lengths: one for each sample; for several text columns, a dict of those, or a row of lengths for each sample.
    max_tokens: the budget, in padded tokens over all columns.
    max_bytes: in place of max_tokens, the budget for a step's activations, as measured on `model`.
    loss_at: `loss_at(rows, length)` returns the loss of such a batch, for a model that does not take token ids.
    max_rows: a further limit on each batch.
    costliest_first: start each epoch with its largest batches, so that a run fails at once or never.
    rank, world_size: by default those of torch.distributed.
    """

    # A DataLoader's iterator that fetches ahead, and how many batches it has handed to the job since `_began_at`.
    _loader: "tuple[weakref.ref[Any], int] | None" = None
    _began_at = 0

    def __init__(
        self,
        lengths: Any,
        max_tokens: int | None = None,
        *,
        max_bytes: int | str | None = None,
        model: torch.nn.Module | None = None,
        loss_at: costs.LossAt | None = None,
        max_rows: int | None = None,
        seed: int = 0,
        costliest_first: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if (max_tokens is None) == (max_bytes is None) or (max_bytes is None) != (model is None):
            raise OomwiseError("BudgetSampler needs one budget: pass max_tokens=, or max_bytes= with model=")
        budget = parse_size(str(max_bytes)) if max_tokens is None else max_tokens
        if not budget > 0 or not (max_rows is None or max_rows > 0):
            raise OomwiseError("max_tokens, max_bytes and max_rows must be above 0: raise the one that is not")
        if (rank is None) != (world_size is None) or not 0 <= (rank or 0) < (1 if world_size is None else world_size):
            raise OomwiseError(
                f"rank={rank} and world_size={world_size} do not go together: pass a rank below world_size, or neither"
            )
        sample_lengths = read_lengths(lengths)
        self._table = sample_lengths.table
        self._cost = costs.TOKENS if model is None else costs.measure(model, loss_at, int(self._table.max()))
        check_each_fits(
            sample_lengths, self._cost, budget, (lambda cost: f"{cost:.0f} tokens") if model is None else format_size
        )
        self._cells = plan.find_cells(self._table, self._cost, budget, max_rows)
        self._seed, self._costliest_first = seed, costliest_first
        self._ranks = None if rank is None or world_size is None else (rank, world_size)
        self._epoch = self._batches_given = self._resume_at = 0

    def _rank_and_size(self) -> tuple[int, int]:
        """Returns the rank and the world size as they are now: the process group may start after the sampler."""
        if self._ranks is None and has_process_group():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return self._ranks or (0, 1)

    def __len__(self) -> int:
        return -(-int(self._cells.batch_counts().sum()) // self._rank_and_size()[1])

    def __iter__(self) -> Iterator[list[int]]:
        return _Batches(self, self._batches())

    def _batches(self) -> Iterator[list[int]]:
        rank, ranks = self._rank_and_size()
        generator = np.random.default_rng([self._seed % 2**64, self._epoch])
        shuffled = generator.permutation(len(self._table))
        samples = shuffled[np.argsort(self._cells.of_sample[shuffled], kind="stable")]
        bounds = plan.batch_bounds(self._cells, ranks)
        order = generator.permutation(len(bounds) - 1)
        if self._costliest_first:
            longest = np.maximum.reduceat(self._table[samples], bounds[:-1]).astype(float)
            batch_costs = np.diff(bounds) * self._cost.at(longest).sum(axis=1)
            first = np.argsort(-batch_costs, kind="stable")[: _COSTLIEST_STEPS * ranks]
            order = np.concatenate([first, order[~np.isin(order, first)]])
        self._batches_given = self._began_at = self._resume_at
        self._resume_at, self._loader = 0, None
        for batch in order[rank::ranks][self._batches_given :]:
            self._batches_given += 1
            yield samples[bounds[batch] : bounds[batch + 1]].tolist()
        self._batches_given = 0

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._batches_given, self._resume_at, self._loader = int(epoch), 0, 0, None

    def _fingerprint(self) -> int:
        return zlib.crc32(plan.batch_bounds(self._cells, self._rank_and_size()[1]), zlib.crc32(self._cells.of_sample))

    def _batches_used(self) -> int:
        if self._loader is None:
            return self._batches_given
        iterator, used = self._loader[0](), self._began_at + self._loader[1]
        return 0 if used >= len(self) and (iterator is None or private_api.has_shut_down(iterator)) else used

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loader": None, "_batches_given": self._batches_used()}

    def state_dict(self) -> dict[str, int]:
        """Returns the position in the data, without the batches that workers have only fetched ahead."""
        return {
            "seed": int(self._seed),
            "epoch": self._epoch,
            "batches": self._batches_used(),
            "plan": self._fingerprint(),
        }

    def load_state_dict(self, state: dict[str, int]) -> None:
        if state.get("plan") != self._fingerprint():
            raise OomwiseError(
                "this state was saved with other lengths, another budget or another world size: use set_epoch() instead"
            )
        self._seed, self._epoch = state["seed"], state["epoch"]
        self._batches_given = self._resume_at = state["batches"]
        self._loader = None


class _Batches(Iterator[list[int]]):
    """One epoch. Unlike a generator, it also hears of the requests that come after its end."""

    def __init__(self, sampler: BudgetBatchSampler, batches: Iterator[list[int]]) -> None:
        self._sampler, self._batches = sampler, batches

    def __next__(self) -> list[int]:
        try:
            return next(self._batches)
        finally:
            callers = itertools.islice(frames_outward(sys._getframe(1)), _MOST_WRAPPERS)
            if found := next(filter(None, map(private_api.fetching_ahead, callers)), None):
                self._sampler._loader = weakref.ref(found[0]), found[1]
