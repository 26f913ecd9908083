"""`oomwise compare`"""

import json

import click

from oomwise._base.errors import OomwiseError
from oomwise.cli.paths import ANY_PATH
from oomwise.cli.progress import showing_progress


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.argument("before", type=ANY_PATH)
@click.argument("after", type=ANY_PATH)
def compare(as_json: bool, before: str, after: str) -> None:
    """Tell what changed between two recordings or snapshots."""
    from oomwise.api.diagnosis import diagnose_path
    from oomwise.diagnose import comparison

    sides = []
    with showing_progress():
        for source in (before, after):
            case = diagnose_path(source)
            if case.run is None:
                raise OomwiseError(f"{source} is a log, with no levels to compare: pass a recording or a snapshot")
            sides.append(case.run())
    changes = comparison.compare(*sides)
    if as_json:
        click.echo(json.dumps(changes, indent=2))
        return
    from oomwise.report.comparison import show_comparison

    show_comparison(changes)
