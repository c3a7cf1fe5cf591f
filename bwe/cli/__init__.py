"""The `bwe` command. Subcommands import their dependencies lazily, to shorten start-up."""

import io
import os
import sys
from pkgutil import resolve_name

import click

from bwe.cli.common import CONTEXT_SETTINGS
from bwe.errors import exit_on_error
from bwe.jobs.process import configure_process

COMMANDS = {
    "run": "run:run",
    "init": "run:init",
    "enrol": "calls:enrol",
    "calibrate": "calls:calibrate",
    "verify": "calls:verify",
    "identify": "calls:identify",
    "speakers": "calls:speakers",
    "diarise": "calls:diarise",
    "adapt": "adapt:adapt",
    "extend": "extend:extend",
    "narrow": "extend:narrow",
    "enhance": "extend:enhance",
    "apply": "extend:apply",
    "compare": "compare:compare",
    "quality": "measure:quality",
    "metrics": "measure:metrics",
    "features": "data:features",
    "embed": "data:embed",
    "train-backend": "score:train_backend",
    "score": "score:score",
    "data": "data:data",
    "train-extender": "train:train_extender",
    "export-extender": "train:export_extender",
}


class _LazyGroup(click.Group):
    """Imports a subcommand's module only when that subcommand is requested."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return resolve_name(f"bwe.cli.{COMMANDS[cmd_name]}") if cmd_name in COMMANDS else None


@click.group(cls=_LazyGroup, context_settings=CONTEXT_SETTINGS)
@click.version_option(package_name="bwe")
def bwe() -> None:
    """Speaker verification on telephone audio.

    \b
    Example: bwe verify speakers.db alice call.wav
    """


def main() -> None:
    if sys.getfilesystemencoding() != "utf-8":  # Paths in tables are UTF-8 in every locale.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    if isinstance(sys.stdout, io.TextIOWrapper):  # Print non-UTF-8 file names byte for byte.
        sys.stdout.reconfigure(errors="surrogateescape")
    configure_process()
    with exit_on_error():
        bwe()
