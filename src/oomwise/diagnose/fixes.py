"""A fix as data: a list of remedies, each of which says whether it may change the job's results.

In the rendered text, every line that does not start with `#` is code to paste as it is.
"""

import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

_LONGEST_LINE = 110


class RecordedCode(NamedTuple):
    """A statement or expression of the user's as a recording has it, with `'...'` for its string literals."""

    location: str
    redacted: str


class SourceCode(NamedTuple):
    """The same code as its file has it, with what stands before and after it on its lines."""

    text: str
    before: str = ""
    after: str = ""
    indent: int = 0


FindSource = Callable[[RecordedCode], SourceCode | None]


@dataclass(frozen=True)
class _Remedy:
    """`comment` has no final full stop. The code of an alternative is printed as a comment."""

    comment: str
    _: KW_ONLY
    changes_results: bool
    is_alternative: bool = False


@dataclass(frozen=True)
class Advice(_Remedy):
    """What to do, in words. The example does not use the user's names, so it is printed as a comment."""

    example: str = ""


@dataclass(frozen=True)
class Setting(_Remedy):
    """Python code that turns on an option of PyTorch, a framework or the C library."""

    code: str


@dataclass(frozen=True)
class SetEnv(_Remedy):
    """An environment variable. An empty value unsets it."""

    name: str
    value: str
    is_windows: bool = False


@dataclass(frozen=True)
class Flag(_Remedy):
    """An option to add to the command that starts the job."""

    program: str
    flag: str


@dataclass(frozen=True)
class Command(_Remedy):
    """A shell command that finds out more."""

    line: str


@dataclass(frozen=True)
class Edit(_Remedy):
    """A change to the user's source at `location`.

    `code` is either the new code, or a transform that makes it from `quotes` as they are on disk. Where the file is
    gone or has changed, or the transform returns None, `otherwise` is printed instead.
    """

    location: str | None
    code: str | Callable[[list[SourceCode]], str | None]
    quotes: tuple[RecordedCode, ...] = ()
    otherwise: Advice | None = None


Remedy = Advice | Setting | SetEnv | Flag | Command | Edit
Fix = list[Remedy]


def render(fix: Iterable[Remedy], find_source: FindSource = lambda code: None) -> str:
    """Returns the text of a fix, with each edit written against the source that `find_source` finds."""
    return "\n".join(line for remedy in fix for line in _lines(remedy, find_source))


def _lines(remedy: Remedy, find_source: FindSource) -> Iterator[str]:
    match remedy:
        case Advice(example=code):
            yield from _format(remedy, code, is_commented=True)
        case Flag(program=program, flag=flag):
            yield from _format(remedy, f"{program} {flag}", is_commented=True)
        case SetEnv(name=name, value=value):
            assignment = f"set {name}={value}" if remedy.is_windows else f"export {name}={shlex.quote(value)}"
            yield from _format(remedy, assignment if value else f"unset {name}")
        case Setting(code=code) | Command(line=code) | Edit(code=str(code)):
            yield from _format(remedy, code)
        case Edit(code=transform) if callable(transform):
            sources = list(filter(None, map(find_source, remedy.quotes)))
            is_found = len(sources) == len(remedy.quotes)
            if is_found and (edited := transform(sources)):
                yield from _format(remedy, edited)
            elif remedy.otherwise:
                yield from _lines(remedy.otherwise, find_source)
                if not is_found and not remedy.is_alternative:
                    yield f"# The code at {remedy.location} cannot be matched to the recording, so no edit is shown."


def _format(remedy: Remedy, code: str, is_commented: bool = False) -> list[str]:
    comment = remedy.comment + " (may change results)" * remedy.changes_results
    lines = [f"# {line}" for line in (comment + (":" if code else ".")).splitlines()] if comment else []
    # `splitlines` would also break the user's string literals, at characters such as a form feed.
    code_lines = code.split("\n") if code else []
    if not (is_commented or remedy.is_alternative):
        return lines + code_lines
    if lines and code and "\n" not in code and len(lines[-1]) + len(code) < _LONGEST_LINE:
        return [*lines[:-1], f"{lines[-1]} {code}"]
    return lines + [f"#   {line}" for line in code_lines]
