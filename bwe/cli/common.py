"""Options and helpers shared by the subcommands."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import click

from bwe.util.options import Option, Options, format_option_name

CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
audio_channel_option = click.option(
    "--audio-channel",
    type=click.IntRange(0, 9999),
    default=0,
    metavar="N",
    help="Audio channel or track to read, counting from 1 (left). With 0, distinct channels are "
    "processed separately if the command supports that, and otherwise rejected. [default: 0]",
)
SYSTEM_HELP = "Speaker model: a recipe work dir, a Kaldi model, an ONNX file or hf:OWNER/REPO."


def note(text: str) -> None:
    click.echo(f"note: {text}", err=True)


def build_field_options(
    classes_by_method: dict[str, type], descriptions: Mapping[str, str]
) -> Callable[[Any], Any]:
    """Return a decorator that adds a click option for each field of the dataclasses.

    An option's help is its field's entry in `descriptions`, if any, then its default for each
    method. A command that has no methods uses the key "".
    """
    defaults_by_field: dict[str, list[str]] = {}
    for method, cls in classes_by_method.items():
        for field in fields(cls):
            default = "the shipped weights" if field.default == "" else str(field.default).lower()
            label = f"{method} default".lstrip()
            defaults_by_field.setdefault(field.name, []).append(f"{label}: {default}")

    def add_options(command: Any) -> Any:
        for name, defaults in reversed(defaults_by_field.items()):
            help_text = f"{descriptions.get(name, '')} [{'; '.join(defaults)}]".lstrip()
            add_option = click.option(format_option_name(name), metavar="VALUE", help=help_text)
            command = add_option(command)
        return command

    return add_options


def select_specified_options(option_values: dict[str, str | None]) -> Options:
    """Return the options from `build_field_options` that were specified on the command line."""
    return {
        name: Option(text, "command line")
        for name, text in option_values.items()
        if text is not None
    }
