"""The `oomwise` command."""

import os
import sys

import click

from oomwise import __version__
from oomwise._base.errors import NO_ROOM, OomwiseError, say
from oomwise.cli.compare import compare
from oomwise.cli.demo import demo
from oomwise.cli.explain import explain
from oomwise.cli.fit import fit
from oomwise.cli.fix import fix
from oomwise.cli.replay import replay
from oomwise.cli.run import run

_BAD_INPUT = 2
_INTERRUPTED = 130


@click.group(
    commands=[run, explain, fix, compare, replay, fit, demo], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, prog_name="oomwise")
def _oomwise() -> None:
    """Find out why PyTorch training runs out of memory. Start with `oomwise run train.py`."""


def main() -> None:
    try:
        sys.exit(_oomwise.main(sys.argv[1:] or ["--help"], "oomwise", standalone_mode=False))
    except OomwiseError as error:
        say(str(error))
    except click.UsageError as error:
        say(f"{error.format_message()} See `{error.ctx.command_path if error.ctx else 'oomwise'} --help`.")
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        say(f"cannot write{f' {error.filename}' if error.filename else ''} ({error.strerror}): free some disk space")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try the unwritten output again as it exits
    except click.Abort:
        sys.exit(_INTERRUPTED)
    sys.exit(_BAD_INPUT)
