"""`oomwise compare`"""

import click

from oomwise._base.errors import OomwiseError
from oomwise.cli.options import ANY_PATH, json_option, print_json
from oomwise.cli.progress import showing_progress


@click.command()
@json_option
@click.argument("before", type=ANY_PATH)
@click.argument("after", type=ANY_PATH)
def compare(as_json: bool, before: str, after: str) -> None:
    """Show how memory use changed between two recordings or snapshots."""
    from oomwise.api.diagnosis import diagnose_path
    from oomwise.diagnose import comparison

    sides = []
    with showing_progress():
        for source in (before, after):
            diagnosis = diagnose_path(source)
            if diagnosis.run is None:
                raise OomwiseError(
                    f"{source} is a log, which has no memory history to compare: pass a recording or a snapshot"
                )
            sides.append(diagnosis.run())
    changes = comparison.compare(*sides)
    if as_json:
        print_json(changes)
        return
    from oomwise.report.comparison import show_comparison

    show_comparison(changes)
