"""The `oomwise` command."""

import os
import sys
from collections.abc import Mapping

import click

from oomwise import __version__
from oomwise._base.errors import NO_ROOM, OomwiseError, say
from oomwise.cli.compare import compare
from oomwise.cli.demo import demo
from oomwise.cli.explain import explain
from oomwise.cli.fit import fit
from oomwise.cli.fix import fix
from oomwise.cli.options import print_json_error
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
    words = sys.argv[1:] or ["--help"]

    def fail(message: str, details: Mapping[str, object] = {}) -> None:
        print_json_error(_oomwise.commands.get(words[0]), words[1:], message, details)

    try:
        exit_code = _oomwise.main(words, "oomwise", standalone_mode=False)
    except OomwiseError as error:
        say(str(error))
        fail(str(error), error.details)
        exit_code = _BAD_INPUT
    except click.UsageError as error:
        say(f"{error.format_message()} See `{error.ctx.command_path if error.ctx else 'oomwise'} --help`.")
        fail(error.format_message())
        exit_code = _BAD_INPUT
    except click.Abort:
        fail("interrupted")
        exit_code = _INTERRUPTED
    except SystemExit:
        fail("ended by a signal")
        raise
    except Exception as error:
        if not (isinstance(error, OSError) and error.errno in NO_ROOM):
            fail(f"a fault in oomwise: {type(error).__name__}: {error}")
            error.__notes__ = ["This is a fault in oomwise, and not in your job. Please report it."]
            raise
        line = f"cannot write{f' {error.filename}' if error.filename else ''} ({error.strerror}): free some disk space"
        say(line)
        fail(line)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try the unwritten output again as it exits
        exit_code = _BAD_INPUT
    sys.exit(exit_code)
