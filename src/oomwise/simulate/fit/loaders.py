"""Makes each DataLoader yield its longest batch, and do so without workers."""

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from oomwise._base.patching import Function, Patches
from oomwise._torch import simulation_api
from oomwise.evidence.rehearsal import LoaderScan
from oomwise.simulate.fit.allocations import AllocationLog

Lengths = dict[Any, list[int]]

_SCAN_S = 4.0
_BATCHES_WITHOUT_TRAINING = 4
_MOST_COLUMNS = 16
_ARROW_ROWS = 50_000
_DEEPEST_NESTING = 3


def _lengths(sample: Any, depth: int = 0) -> list[int]:
    """Returns the length of each column of a sample. A text's length stands for its number of tokens."""
    if isinstance(sample, (str, bytes)):
        return [len(sample)]
    if hasattr(sample, "shape"):
        return [torch.Size(sample.shape).numel()]
    has_numbers = isinstance(sample, (list, tuple)) and sample and isinstance(sample[0], (int, float))
    if has_numbers and (depth or len(sample) > _MOST_COLUMNS):  # a sequence, and not a sample's few fields
        return [len(sample)]
    if isinstance(sample, list) and depth:
        return [sum(length for part in sample for length in _lengths(part, depth + 1))]
    parts = sample.values() if isinstance(sample, Mapping) else sample if isinstance(sample, (list, tuple)) else None
    parts = getattr(sample, "__dict__", {}).values() if parts is None else parts
    return [length for part in parts for length in _lengths(part, depth + 1)] if depth < _DEEPEST_NESTING else []


def _arrow_lengths(dataset: Any) -> Iterator[tuple[int, ...]] | None:
    """Returns each row's lengths, quickly, for a `datasets` table with flat columns, and otherwise None."""
    if not type(dataset).__module__.startswith("datasets.") or dataset.format["type"] == "custom":
        return None
    import pyarrow
    from pyarrow import compute, types

    def measure(kind: Any) -> Any:
        is_list = types.is_list(kind) or types.is_large_list(kind)
        if is_list and types.is_primitive(kind.value_type):
            return compute.list_value_length
        return compute.utf8_length if kind in (pyarrow.string(), pyarrow.large_string()) else None

    schema = dataset.data.schema
    measures = {column.name: measure(column.type) for column in schema if not types.is_primitive(column.type)}
    if not measures or None in measures.values():
        return None
    tables = dataset.with_format("arrow").iter(_ARROW_ROWS)
    columns = ([count(table[name]).fill_null(0).to_pylist() for name, count in measures.items()] for table in tables)
    return (row for chunk in columns for row in zip(*chunk, strict=True))


def _scan(dataset: Any, indices: list[Any]) -> Lengths:
    deadline, lengths = time.monotonic() + _SCAN_S, {}
    rows = _arrow_lengths(dataset)
    measured = ((index, _lengths(dataset[index])) for index in indices) if rows is None else enumerate(rows)
    for index, row in measured:
        lengths[index] = [sum(row), *row[:_MOST_COLUMNS]] if row else []
        if time.monotonic() > deadline:
            break
    return {index: lengths[index] for index in indices if index in lengths}


def _costliest(batches: list[list[Any]], lengths: Lengths, is_shuffled: bool) -> list[Any]:
    """Returns the indices of the largest batch, after padding, that the loader can make."""

    def padded(batch: list[Any]) -> int:
        columns = itertools.zip_longest(*(lengths.get(index, []) for index in batch), fillvalue=0)
        return len(batch) * sum(map(max, itertools.islice(columns, 1, None)))

    if not is_shuffled:
        return max(batches, key=padded)
    # Any samples may meet in some epoch, so take the longest in all, and in each column, in turn.
    width = max(map(len, lengths.values()))
    by_column = (sorted(lengths, key=lambda index, at=at: -sum(lengths[index][at : at + 1])) for at in range(width))  # type: ignore[misc]
    longest = dict.fromkeys(
        index for row in itertools.islice(zip(*by_column, strict=True), len(batches[0])) for index in row
    )
    return list(itertools.islice(itertools.cycle(longest), len(batches[0])))


class _StreamInWorker(torch.utils.data.IterableDataset[Any]):
    """A stream asks which worker it is in, to take its share."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        samples = None
        while True:
            with simulation_api.as_only_worker(self._dataset):
                samples = samples or itertools.chain(self._dataset)
                sample = next(samples, self)
            if sample is self:
                return
            yield sample


class LongestBatchLoaders:
    def __init__(self, device: AllocationLog, backward_passes: Callable[[], int], cuts_idle_loops: bool) -> None:
        self._device, self._rehearsal, self._backward_passes = device, device.rehearsal, backward_passes
        self._costliest: dict[tuple[int, int], list[Any] | None] = {}
        self.batch_size: int | None = None
        self.most_rows: int | None = None
        self._passes_at_starts: dict[object, int] = {}  # for each iterator that is running
        self._cut: set[object] = set()
        self._cuts_idle_loops = cuts_idle_loops
        self.starts = self.batches_drawn = self.model_calls = 0

    def training_loops(self) -> set[object]:
        return {one for one, passes in self._passes_at_starts.items() if passes < self._backward_passes()}

    def end_epoch(self) -> bool:
        """Ends each loop over a loader that has trained, and returns whether there was any."""
        self._cut = self.training_loops()
        return bool(self._cut)

    def install(self, patches: Patches) -> None:
        patches.wrap(torch.utils.data.DataLoader, "__iter__", self._iterate)

    def _iterate(self, _: Function, loader: Any) -> Any:
        local = copy.copy(loader)
        vars(local).update(num_workers=0, pin_memory=False, timeout=0, persistent_workers=False)
        if loader.num_workers and loader.worker_init_fn:
            with simulation_api.as_only_worker(loader.dataset):
                loader.worker_init_fn(0)
        if loader.num_workers and isinstance(loader.dataset, torch.utils.data.IterableDataset):
            vars(local)["dataset"] = _StreamInWorker(loader.dataset)
        if isinstance(loader.dataset, torch.utils.data.IterableDataset) or loader.batch_sampler is None:
            self._note(LoaderScan(None, 0, False))
            self.batch_size = loader.batch_size
            if loader.batch_sampler is not None:  # for a stream, it only counts samples
                vars(local)["batch_sampler"] = self._until_cut(iter(loader.batch_sampler))
        else:
            vars(local)["batch_sampler"] = self._until_cut(self._batches(loader))
        return simulation_api.iterate_in_process(local)

    def _until_cut(self, batches: Iterator[list[Any]]) -> Iterator[list[Any]]:
        """Stops at the end of the training steps, or early if the loop neither trains nor keeps memory."""
        self._passes_at_starts[token := object()] = passes_before = self._backward_passes()
        self.starts += 1
        levels: list[int] = []  # after each batch on which a model ran
        rows, model_calls = 0, self.model_calls
        try:
            for position, batch in enumerate(batches):
                if self.model_calls > model_calls:
                    levels.append(self._device.allocated_bytes())
                model_calls, has_trained = self.model_calls, self._backward_passes() > passes_before
                if token in self._cut or (not has_trained and self._is_idle(position, levels)):
                    return
                self.batches_drawn += 1
                rows = rows or len(batch[: self.most_rows])
                self.batch_size = rows
                yield batch[: self.most_rows]
        finally:
            del self._passes_at_starts[token]

    def _is_idle(self, position: int, levels: list[int]) -> bool:
        """Whether the rest of a loop that does not train would show nothing new."""
        is_growing = len(levels) >= _BATCHES_WITHOUT_TRAINING and levels[-1] > max(levels[-3:-1])
        if is_growing and len(levels) > 2 * _BATCHES_WITHOUT_TRAINING:
            self._device.note_feature("kept outputs")
        # The first rank may fetch several batches for every rank before its model runs.
        has_no_model = not levels and position >= _BATCHES_WITHOUT_TRAINING * self._rehearsal.gpus
        is_idle = (
            self._cuts_idle_loops and not is_growing and (has_no_model or len(levels) >= _BATCHES_WITHOUT_TRAINING)
        )
        if is_idle:
            self._device.note_feature("cut loop")
        return is_idle

    def _note(self, scan: LoaderScan) -> None:
        if scan not in self._rehearsal.scans:
            self._rehearsal.scans.append(scan)

    def _batches(self, loader: Any) -> Iterator[list[Any]]:
        """Yields the first batch, and then the costliest in place of each of the others."""
        deadline, sampler = time.monotonic() + _SCAN_S, iter(loader.batch_sampler)
        batches = [list(batch) for batch in itertools.takewhile(lambda _: time.monotonic() < deadline, sampler)]
        if not batches:
            return
        key = (id(loader.dataset), len(batches[0]))
        if is_first_pass := key not in self._costliest:
            self._costliest[key] = self._search(loader, batches)
        costliest = self._costliest[key]
        for position, batch in enumerate(batches):
            is_due = position or not is_first_pass or len(batches) == 1
            yield (
                costliest if costliest and is_due and (self._cuts_idle_loops or len(batch) == len(costliest)) else batch
            )

    def _search(self, loader: Any, batches: list[list[Any]]) -> list[Any] | None:
        dataset, indices = loader.dataset, list(dict.fromkeys(index for batch in batches for index in batch))
        samples = len(indices)
        with contextlib.suppress(TypeError):
            samples = samples if len(batches) >= len(loader.batch_sampler) else len(dataset)
        source = dataset
        while isinstance(source, torch.utils.data.Subset):
            source = source.dataset
        if type(source) is torch.utils.data.TensorDataset:
            self._note(LoaderScan(samples, samples, False))
            return None
        lengths = _scan(dataset, indices)
        is_varied = len(set(map(tuple, lengths.values()))) > 1
        is_measured = any(lengths.values()) or loader.collate_fn is torch.utils.data.default_collate
        self._note(LoaderScan(samples if is_measured else None, len(lengths), is_varied))
        is_even = all(len(batch) == len(batches[0]) for batch in batches[:-1])
        is_shuffled = is_even and isinstance(indices[0], int) and indices != sorted(indices)
        return _costliest(batches, lengths, is_shuffled) if is_varied else None
