"""Takes a failed pass out of TRL's activation offloading, which keeps each saved tensor until it is asked for it."""

import inspect

from oomwise._torch import private_api
from oomwise.cures.guard.work import Undo

_TABLES = (
    "tracker",
    "fwd_stash",
    "bwd_tensor_stash",
    "bwd_ev_stash",
    "storage_to_tensor_id",
    "_storage_key_by_tensor_id",
)


def save_state() -> list[Undo]:
    """Returns the function that drops what has been offloaded from now on, if this runs under such offloading."""
    packs = [one for one in private_api.outer_saved_tensor_hooks()[:1] if inspect.isfunction(one)]
    owners = [inspect.getclosurevars(one).nonlocals.get("self") for one in packs if one.__module__.startswith("trl.")]
    if not owners or not hasattr(owner := owners[0], "tracker"):
        return []
    tables = [(table, set(table)) for name in _TABLES if (table := getattr(owner, name, None)) is not None]

    def undo() -> None:
        for table, earlier in tables:
            for key in table.keys() - earlier:
                del table[key]
        if not tables[0][0]:
            vars(owner).update(is_first_forward_call=True, is_first_backward_call=True)

    return [undo]
