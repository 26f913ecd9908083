"""One record to and from one line of JSON."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any

from oomwise.evidence.records import KINDS

_NAMES = {cls: name for name, cls in KINDS.items()}
_Parser = Callable[[Any], Any]


def _stated_fields(record: Any) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    stated = {}
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if value != default:
            stated[field.name] = value
    return stated


_encoder = json.JSONEncoder(separators=(",", ":"), default=_stated_fields)


def encode(record: object) -> bytes:
    return _encoder.encode({"kind": _NAMES[type(record)], **_stated_fields(record)}).encode() + b"\n"


def decode(fields: dict[str, Any]) -> object | None:
    """Build the record, or None for a kind that a later version added. Raises ValueError if it is malformed."""
    try:
        cls = KINDS.get(fields["kind"])
        return cls and _parser(cls)(fields)
    except (TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"malformed record: {error}") from error


def _expect(*allowed: type) -> _Parser:
    def check(value: Any) -> Any:
        if type(value) not in allowed:
            raise TypeError(f"expected {allowed[0].__name__}")
        return value

    return check


@functools.cache
def _parser(hint: Any) -> _Parser:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return lambda value: value
    if origin in (types.UnionType, typing.Union):
        present = _parser(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is list:
        item, as_list = _parser(arguments[0]), _expect(list)
        return as_list if arguments[0] is Any else lambda value: [item(entry) for entry in as_list(value)]
    if origin is dict:
        entry = _parser(arguments[1])
        return lambda value: {key: entry(item) for key, item in value.items()}
    if hint in (int, str, bool):
        return _expect(hint)
    if hint is float:
        return _expect(float, int)
    return _dataclass_parser(hint) if dataclasses.is_dataclass(hint) else _tuple_parser(hint)


def _plain_types(hint: Any) -> set[type]:
    """The types of the values that pass as they are. Most do, and a call for each would double the time to read."""
    options = typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else (hint,)
    return {option for option in options if option in (int, float, str, bool, types.NoneType)}


def _dataclass_parser(build: Any) -> _Parser:
    fields = [(name, _plain_types(hint), _parser(hint)) for name, hint in typing.get_type_hints(build).items()]

    def parse(value: dict[str, Any]) -> Any:
        if type(value) is not dict:
            raise TypeError("expected dict")
        stated = {}
        for name, plain, parse_field in fields:
            if name in value:
                item = value[name]
                stated[name] = item if type(item) in plain else parse_field(item)
        return build(**stated)

    return parse


def _tuple_parser(build: Any) -> _Parser:
    hints = typing.get_type_hints(build).values()
    parsers, plain = list(map(_parser, hints)), set.intersection(*map(_plain_types, hints))

    def parse(value: list[Any]) -> Any:
        if len(value) == len(parsers) and plain.issuperset(map(type, value)):
            return build(*value)
        return build(*(parse_item(item) for parse_item, item in zip(parsers, value, strict=False)))

    return parse
