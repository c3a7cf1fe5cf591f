"""`bwe run` and `bwe init`, which run the recipe without a source checkout."""

from pathlib import Path

import click

from bwe.recipe.plan.scripts import copy_settings, run_recipe


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(arguments: tuple[str, ...]) -> None:
    """Run the recipe, as ./run.sh does in a checkout."""
    run_recipe(arguments)


@click.command()
@click.argument("directory", type=Path, default=".")
def init(directory: Path) -> None:
    """Copy the recipe's conf/ and cmd.sh for editing.

    `bwe run` reads the copies when it is started in DIRECTORY (default: the current directory).

    \b
    Example: bwe init study && cd study && bwe run
    """
    copy_settings(directory)
    click.echo(f"Wrote {directory / 'conf'} and {directory / 'cmd.sh'}")
