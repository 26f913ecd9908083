"""`oomwise replay`"""

import click

from oomwise._base.errors import OomwiseError
from oomwise._base.sizes import parse_size
from oomwise.cli.options import ANY_PATH, json_option, print_json
from oomwise.cli.progress import showing_progress


@click.command()
@click.option("--capacity", metavar="SIZE", help="The memory that PyTorch may reserve on each GPU, such as 39GiB.")
@click.option("--conf", metavar="SETTINGS", help="Replay with this PYTORCH_CUDA_ALLOC_CONF, not the recorded one.")
@json_option
@click.argument("snapshot", type=ANY_PATH)
def replay(capacity: str | None, conf: str | None, as_json: bool, snapshot: str) -> None:
    """Try other allocator settings on a CUDA snapshot."""
    from oomwise.allocator.settings import parse_settings
    from oomwise.diagnose.verdicts.replay import replay_snapshot
    from oomwise.evidence.snapshots import read_snapshot
    from oomwise.evidence.sources import open_source

    capacity_bytes = None if capacity is None else parse_size(capacity)
    settings = None if conf is None else parse_settings(conf)
    with showing_progress(snapshot != "-"), open_source(snapshot) as source:
        if source.kind != "snapshot":
            raise OomwiseError(f"{source.name} is text, and replay needs a snapshot: for a log, use `oomwise explain`")
        report = replay_snapshot(read_snapshot(source), capacity_bytes, settings)
    if as_json:
        print_json(report.to_dict())
        return
    from oomwise.report.replay import show_replay

    show_replay(report)
