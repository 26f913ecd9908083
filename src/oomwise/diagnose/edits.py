"""Builds the edits that quote the user's code: the statement that fills a holder, and a checkpoint's load."""

from __future__ import annotations

import ast
import keyword
from dataclasses import dataclass
from typing import TYPE_CHECKING

from oomwise._base.syntax import parse_quietly
from oomwise.diagnose.fixes import Advice, Edit, RecordedCode, SourceCode
from oomwise.diagnose.recording.holder_paths import expression_of

if TYPE_CHECKING:
    from oomwise.evidence.records import Checkpoint, Holder, Part

_NEEDS_NO_BRACKETS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.Dict, ast.List)
_COLLECTIONS = (ast.List, ast.Tuple, ast.Set, ast.Dict, ast.ListComp, ast.SetComp, ast.DictComp)
_LOAD_OPTIONS = ("weights_only", "strict")
_LOAD_EXAMPLE = "rest = oomwise.load_checkpoint(path, model=model, optimizer=optimizer)"


def place_of(holder: Holder) -> str:
    return holder.site.location if holder.site else "the line that stores it"


def edit_stored_value(
    holder: Holder, why: str, template: str, *, changes_results: bool, helper: str = ""
) -> Edit | None:
    """Wraps the value that goes into the holder, as in `{}.item()`. Returns None if no statement shows that value."""
    site = holder.site
    if site is None or not site.accumulates or _stored_value(site.statement) is None:
        return None
    in_words = f"{why}.\nAt {site.location}, store this in `{expression_of(holder.path)}` instead"
    return Edit(
        f"{why}. Replace {site.location} with",
        site.location,
        _WrapStoredValue(template, helper),
        quotes=(RecordedCode(site.location, site.statement),),
        otherwise=Advice(in_words, helper + template.format("value"), changes_results=changes_results),
        changes_results=changes_results,
    )


def edit_stored_part(
    part: Part, why: str, template: str, *, changes_results: bool, location: str | None = None
) -> Edit | Advice:
    """Wraps the value that goes into a part's holder, or says in words to do so."""
    from oomwise.evidence.records import Holder  # already loaded, with the recording

    holder = Holder(part.holder or "", part.type, {}, site=part.site)
    place = f", at {place}" if (place := location or part.location) else ""
    in_words = Advice(f"{why}{place}", template.format("value"), changes_results=changes_results)
    return edit_stored_value(holder, why, template, changes_results=changes_results) or in_words


def edit_holder(holder: Holder, comment: str, template: str, *, changes_results: bool) -> Edit:
    """Adds code that uses the holder, as in `{0}.clear()`, under the name that the line which fills it uses."""
    site, name = holder.site, expression_of(holder.path)
    if site is None or (container := _container(site.statement)) is None:
        return Edit(comment, site.location if site else None, template.format(name), changes_results=changes_results)
    code = RecordedCode(site.location, ast.unparse(container))
    return edit_expression(code, comment, template, example_name=name, changes_results=changes_results)


def edit_expression(
    code: RecordedCode, comment: str, template: str, *, example_name: str, changes_results: bool
) -> Edit:
    """Adds code in which `{0}` stands for an expression of the user's."""
    in_words = Advice(comment, template.format(example_name), changes_results=changes_results)
    return Edit(comment, code.location, _Fill(template), (code,), in_words, changes_results=changes_results)


def stream_checkpoint(load: Checkpoint, opening: str, is_alternative: bool = False) -> Edit | Advice:
    """Replaces `torch.load` and its `load_state_dict` calls with one `load_checkpoint`."""
    comment = f"{opening}, in place of {load.location or 'torch.load'} and its load_state_dict calls"
    in_words = Advice(comment, _LOAD_EXAMPLE, changes_results=False)
    if not (load.location and load.statement and load.restores):
        return in_words
    restores = [RecordedCode(site.location, site.statement) for site in load.restores]
    lines = ", ".join(code.location.rpartition(":")[2] for code in restores)
    return Edit(
        f"{opening}. Replace {load.location}, and line{'s' * (len(restores) > 1)} {lines}, with",
        load.location,
        _LoadCheckpointCall(),
        quotes=(RecordedCode(load.location, load.statement), *restores),
        otherwise=in_words,
        changes_results=False,
        is_alternative=is_alternative,
    )


def _statement(text: str) -> ast.stmt | None:
    tree = parse_quietly(text)
    return tree.body[0] if tree and len(tree.body) == 1 else None


def _stored_value(text: str) -> ast.expr | None:
    match _statement(text):
        case (
            ast.Expr(ast.Call(args=[*_, value])) | ast.AugAssign(value=value) | ast.Assign([ast.Subscript(), *_], value)
        ):
            return None if isinstance(value, ast.Starred) else value
    return None


def _adds_many(text: str) -> bool:
    match _statement(text):
        case ast.Expr(ast.Call(ast.Attribute(attr="extend"))):
            return True
    return False


def _container(text: str) -> ast.expr | None:
    match _statement(text):
        case ast.Expr(ast.Call(ast.Attribute(name))) | ast.AugAssign(name) | ast.Assign([ast.Subscript(name), *_]):
            return name
        case ast.Assign([ast.Name() | ast.Attribute() as name, *_]):
            return name
    return None


@dataclass(frozen=True)
class _Fill:
    template: str

    def __call__(self, quotes: list[SourceCode]) -> str:
        return self.template.format(quotes[0].text)


@dataclass(frozen=True)
class _WrapStoredValue:
    template: str
    helper: str

    def __call__(self, quotes: list[SourceCode]) -> str | None:
        """Returns the whole of the statement's lines, since those are what the user replaces."""
        (code,) = quotes
        if (value := _stored_value(code.text)) is None:
            return None
        calls_a_method = self.template.startswith("{}.")
        is_collection = isinstance(value, _COLLECTIONS) or _adds_many(code.text)
        if isinstance(value, ast.GeneratorExp) or (calls_a_method and is_collection):
            return None
        text, lines = code.text.encode(), code.text.encode().splitlines(keepends=True)
        start = sum(map(len, lines[: value.lineno - 1])) + value.col_offset
        end = sum(map(len, lines[: (value.end_lineno or 1) - 1])) + (value.end_col_offset or 0)
        stored = text[start:end].decode()
        wrapped = self.template.format(stored if isinstance(value, _NEEDS_NO_BRACKETS) else f"({stored})")
        return f"{self.helper}{code.before}{text[:start].decode()}{wrapped}{text[end:].decode()}{code.after}"


@dataclass(frozen=True)
class _LoadCheckpointCall:
    def __call__(self, quotes: list[SourceCode]) -> str | None:
        if any(code.before or code.after.lstrip("; \t")[:1] not in ("", "#") for code in quotes):
            return None  # replacing these lines would drop the rest of what they do
        if len({code.indent for code in quotes}) > 1:
            return None  # a restore under an `if` would always run
        match _statement(quotes[0].text):
            case ast.Assign([variable], ast.Call(args=[path, *_]) as load):
                arguments, keywords = [ast.get_source_segment(quotes[0].text, path) or ""], list(load.keywords)
            case _:
                return None
        for restore in quotes[1:]:
            match _statement(restore.text):
                case ast.Expr(ast.Call(ast.Attribute(target), [state], more)):
                    key = getattr(state.slice, "value", None) if isinstance(state, ast.Subscript) else "model"
                    if not (isinstance(key, str) and key.isidentifier()) or keyword.iskeyword(key):
                        return None
                    if any(argument.startswith(f"{key}=") for argument in arguments):
                        return None
                    arguments.append(f"{key}={ast.get_source_segment(restore.text, target)}")
                    keywords += more
                case _:
                    return None
        turned_off = {one.arg for one in keywords if isinstance(one.value, ast.Constant) and one.value.value is False}
        if options := {name: False for name in _LOAD_OPTIONS if name in turned_off}:
            arguments.insert(1, repr(options))
        name = ast.get_source_segment(quotes[0].text, variable)
        return f"import oomwise; {name} = oomwise.load_checkpoint({', '.join(arguments)})"
