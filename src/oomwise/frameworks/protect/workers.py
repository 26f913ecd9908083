"""Gives DataLoader workers a dataset's large lists in shared form. The job's own process keeps the lists themselves."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from oomwise._base.errors import OomwiseError, say
from oomwise._base.fault_barrier import FaultBarrier
from oomwise._base.patching import Function, patch, shadowed
from oomwise._base.sizes import format_size
from oomwise._torch import private_api
from oomwise.cures.shared_data.datasets import Found, large_lists
from oomwise.cures.shared_data.packing import pack
from oomwise.cures.shared_data.stand_in import Collate, StandIn
from oomwise.cures.trials import forking
from oomwise.frameworks.protect import marks
from oomwise.probe import events
from oomwise.probe.tracker import Tracker

_TRYOUT_S = 30
_TRYOUT_SAMPLES = 8
_shield = FaultBarrier("sharing datasets with workers")
# Whether each loader's records were left as they were by the tryout.
_verdicts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
_said: set[str] = set()


def install() -> None:
    patch(torch.utils.data.DataLoader, private_api.STARTS_WORKERS, _wrap)


def _wrap(original: Function) -> Function:
    def start_workers(loader: Any) -> Any:
        with contextlib.ExitStack() as stack:
            is_map_style = not isinstance(loader.dataset, torch.utils.data.IterableDataset)
            if (
                marks.is_any_in_force()
                and loader.num_workers
                and is_map_style
                and _shield.is_on
                and hasattr(os, "fork")
            ):
                with _shield:
                    stack.enter_context(_sharing(loader))
            return original(loader)

    return start_workers


@contextlib.contextmanager
def _sharing(loader: Any) -> Iterator[None]:
    """The lists are packed anew for each start of the workers, since the job may change them between epochs."""
    found = list(large_lists(loader, ("dataset",))) if _verdicts.get(loader, True) else []
    try:
        lists = {id(one.records): one.records for one in found}
        stand_ins = {key: StandIn(pack(records), records) for key, records in lists.items()}
    except OomwiseError:
        _report(found, is_shared=False)
        found, _verdicts[loader] = [], False
    with contextlib.ExitStack() as stack:
        for one in found:
            stack.enter_context(shadowed(one.owner, one.name, stand_ins[id(one.records)]))
        if found:
            stack.enter_context(shadowed(loader, "collate_fn", Collate(loader.collate_fn, list(stand_ins.values()))))
            if loader not in _verdicts:
                _verdicts[loader] = _leaves_records_alone(loader, list(stand_ins.values()))
                _report(found, _verdicts[loader])
            if _verdicts[loader]:
                events.notify(Tracker.dataset_shared)
            else:
                stack.close()
        yield


def _leaves_records_alone(loader: Any, stand_ins: list[StandIn]) -> bool:
    """Reads one batch in a throwaway process, where the dataset's code can change nothing that matters."""

    def read_a_batch() -> None:
        events.state.probes = []
        torch.set_num_threads(1)
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        dataset, count = loader.dataset, len(loader.dataset)
        samples = [dataset[index] for index in range(0, count, max(1, count // _TRYOUT_SAMPLES))]
        loader.collate_fn(samples if loader.batch_sampler is not None else samples[0])
        forking.leave(int(not all(one.is_untouched for one in stand_ins)))

    process = forking.fork(read_a_batch)
    process.join(_TRYOUT_S)
    process.kill()
    process.join()
    return process.exitcode == 0


def _report(found: list[Found], is_shared: bool) -> None:
    for one in found:
        what = f"`{one.label}` ({len(one.records):,} records, about {format_size(one.size_bytes)})"
        if what not in _said:
            _said.add(what)
            if is_shared:
                say(f"shared {what} with the DataLoader's workers, so that they do not copy it")
            else:
                say(f"did not share {what}: it cannot be packed, or a trial read failed or changed its records")
