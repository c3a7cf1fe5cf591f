"""Conversion between Kaldi-style `--name=value` options and settings dataclasses."""

import dataclasses
import difflib
import math
import re
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from bwe.errors import BweError, add_error_context
from bwe.util.files import read_numbered_lines

_get_type_hints: Callable[[type], dict[str, Any]] = cache(typing.get_type_hints)
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_QUOTED_TEXT = re.compile(r"""^(["'])((?:(?!\1).)*)\1$""")


class Option(NamedTuple):
    """An option's unparsed value, and its location (such as `file:line`) for error messages."""

    text: str
    location: str


type Options = dict[str, Option]


def parse_option(arg: str, location: str) -> tuple[str, Option]:
    """Parse `--name=value` into a field name and an `Option`. As in Kaldi, `--name` means true."""
    match = re.fullmatch(r"--([A-Za-z][\w-]*)(?:(?:\s*=\s*|\s+)(.*))?", arg, re.DOTALL)
    if not match:
        raise BweError(f"{location}: cannot read {arg!r}; write it as --name=value")
    text = "true" if match[2] is None else match[2]
    return match[1].lower().replace("-", "_"), Option(text, location)


def read_options(*paths: Path) -> Options:
    """Read conf files. Later files override earlier ones; a conflict within a file is an error."""
    merged: Options = {}
    for path in paths:
        file_options: Options = {}
        for line_number, line in read_numbered_lines(path):
            if not (arg := re.sub(r"(^|\s)#.*", "", line).strip()):
                continue
            name, option = parse_option(arg, f"{path}:{line_number}")
            option = option._replace(text=_QUOTED_TEXT.sub(r"\2", option.text))
            if name in file_options and file_options[name].text != option.text:
                raise BweError(
                    f"{option.location}: {format_option_name(name)} is also set at "
                    f"{file_options[name].location}; delete one of the two lines"
                )
            file_options[name] = option
        merged |= file_options
    return merged


def make_paths_absolute(options: Options, names: Collection[str]) -> Options:
    """Make the path options in `names` absolute, so that jobs and pipes run in any directory."""
    return options | {
        name: option._replace(text=str(Path(option.text).expanduser().absolute()))
        for name, option in options.items()
        if name in names and option.text
    }


def format_option_name(name: str) -> str:
    """Convert a field name to an option name: `max_chunk` to `--max-chunk`."""
    return "--" + name.replace("_", "-")


def format_suggestion(value: str, choices: Collection[str]) -> str:
    """Return a hint for an invalid `value`: the closest of `choices`, or else all of them."""
    matches = difflib.get_close_matches(value, choices, n=1)
    return f"did you mean {matches[0]}?" if matches else f"choose from {', '.join(choices)}"


def require_choice(label: str, value: str, choices: Collection[str]) -> None:
    """Raise `BweError` if `value` is not in `choices`. The message starts with `label`."""
    if value not in choices:
        raise BweError(f"{label} cannot be {value!r}; {format_suggestion(value, choices)}")


def validate_option(is_valid: bool, name: str, requirement: str) -> None:
    """Raise `BweError` for option `name` unless `is_valid`. `build_settings` adds the location."""
    if not is_valid:
        raise BweError(f"{format_option_name(name)} must be {requirement}")


def require_known_options(options: Options, known_names: Collection[str]) -> None:
    """Raise `BweError` for an option that is not in `known_names`."""
    for name, option in options.items():
        if name not in known_names:
            option_name = format_option_name(name)
            choices = list(map(format_option_name, known_names))
            hint = format_suggestion(option_name, choices) if choices else "remove it"
            raise BweError(f"{option.location}: unknown option {option_name}; {hint}")


def get_field_types(cls: type) -> Mapping[str, Any]:
    """Return the type of each field of the dataclass `cls`, by name."""
    hints = _get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def build_settings[T](cls: type[T], options: Options) -> T:
    """Build the dataclass `cls` from `options`. Errors give the location of the invalid option."""
    types = get_field_types(cls)
    require_known_options(options, types)
    values = {}
    for name, option in options.items():
        with add_error_context(f"{option.location}: {format_option_name(name)}"):
            values[name] = _parse_value(option.text, types[name])
    try:
        return cls(**values)
    except BweError as error:
        for name, option in options.items():
            if str(error).startswith(f"{format_option_name(name)} "):
                value = f", not {option.text!r}" if " must be " in str(error) else ""
                raise BweError(f"{option.location}: {error}{value}") from None
        paths = [option.location.rsplit(":", 1)[0] for option in options.values()]
        raise BweError(f"{paths[-1]}: {error}" if paths else str(error)) from None


def _parse_value(text: str, value_type: Any) -> Any:
    if typing.get_origin(value_type) is tuple:
        item_type = typing.get_args(value_type)[0]
        return tuple(_parse_value(item, item_type) for item in text.replace(",", " ").split())
    if value_type is bool:
        if text.lower() not in _BOOLEANS:
            raise BweError(f"{text!r} is not a boolean; write true or false")
        return _BOOLEANS[text.lower()]
    if value_type in (int, float):
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or (value_type is int and not value.is_integer()):
            expected = "an integer, such as 30" if value_type is int else "a number, such as 0.5"
            raise BweError(f"cannot read {text!r}; write {expected}")
        return value_type(value)
    return text


def added_option[T](default: T) -> T:
    """Declare a dataclass field that older models and cache records lack.

    A missing field means `default`, so `default` must never change: set a new value in conf/.
    """
    return dataclasses.field(default=default, metadata={"added_option": True})


def to_args(settings: Any) -> list[str]:
    """Convert a settings dataclass to `--name=value` arguments."""
    return [
        f"{format_option_name(field.name)}={_format_value(getattr(settings, field.name))}"
        for field in dataclasses.fields(settings)
    ]


def to_fingerprint_args(settings: Any) -> list[str]:
    """Return `to_args(settings)` without the `added_option` fields that have their defaults."""
    return [
        arg
        for field, arg in zip(dataclasses.fields(settings), to_args(settings), strict=True)
        if not field.metadata.get("added_option") or getattr(settings, field.name) != field.default
    ]


def from_args[T](cls: type[T], args: Iterable[str], location: str) -> T:
    """Build the dataclass `cls` from `args`; the inverse of `to_args`."""
    return build_settings(cls, dict(parse_option(arg, location) for arg in args))


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_format_value, value))
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
