"""Parameter types that complete as paths in a shell, and leave the checks to the commands' own messages."""

import click

ANY_PATH = click.Path(readable=False, allow_dash=True)
