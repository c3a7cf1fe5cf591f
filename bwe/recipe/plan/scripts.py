"""Locates and runs the recipe's scripts, and copies its settings for the user to edit."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from bwe.errors import BweError

_PACKAGE_PARENT = Path(__file__).resolve().parents[3]
RECIPE_ROOT = (
    _PACKAGE_PARENT / "bwe_recipe" if (_PACKAGE_PARENT / "bwe_recipe").is_dir() else _PACKAGE_PARENT
)
"""The directory of run.sh, in a checkout or an installed package. The latter is read-only."""
_EDITABLE_NAMES = ("cmd.sh", "conf")


def has_user_settings(root_directory: Path) -> bool:
    """Return whether conf/ is a copy from `copy_settings`, not, for example, a Kaldi recipe's."""
    return (root_directory / "conf/bwe.conf").is_file()


def copy_settings(root_directory: Path) -> None:
    """Copy cmd.sh and conf/ to `root_directory`, where `run_recipe` reads them if started there."""
    for name in _EDITABLE_NAMES:
        if os.path.lexists(root_directory / name):
            raise BweError(
                f"{root_directory / name}: already exists; move it, or specify a new directory"
            )
    for source_path in (RECIPE_ROOT / "cmd.sh", *(RECIPE_ROOT / "conf").rglob("*.conf")):
        target_path = root_directory / source_path.relative_to(RECIPE_ROOT)
        target_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source_path, target_path)


def run_recipe(args: Sequence[str]) -> NoReturn:
    """Exec run.sh with `args`, using this interpreter and the current directory as BWE_HOME."""
    python = Path(sys.executable).with_name("python3")
    if not (python.exists() and python.samefile(sys.executable)):
        raise BweError(
            f"{python}: is not the running interpreter {sys.executable}; "
            "install bwe into a virtual environment"
        )
    if not (bash := shutil.which("bash")):
        raise BweError("bash: is not on PATH, and the recipe needs it; install it")
    environment = {"BWE_BIN": str(python.parent), "BWE_HOME": str(Path.cwd())}
    os.execve(bash, [bash, str(RECIPE_ROOT / "run.sh"), *args], os.environ | environment)
