"""Installing conda-forge's Kaldi and SoX, without conda."""

import asyncio
import fcntl
import sys
from importlib.util import find_spec
from pathlib import Path

from bwe.errors import BweError, format_one_line

PACKAGE_SPECS = ["kaldi ==5.5.1172 cpu*", "sox"]


def install_kaldi(prefix: Path) -> None:
    """Install Kaldi and SoX into `prefix`, unless they are already installed there."""
    marker_path, expected_marker = prefix / "installed", f"{prefix} {PACKAGE_SPECS}"

    def is_installed() -> bool:
        return marker_path.exists() and marker_path.read_text() == expected_marker

    if is_installed():
        return
    if not find_spec("rattler"):
        raise BweError(
            "Kaldi is not installed; set KALDI_ROOT to your build, or install bwe with its "
            "extra `kaldi`, which fetches one"
        )
    prefix.mkdir(parents=True, exist_ok=True)
    with (prefix / ".installing").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_installed():  # Another process installed it while this one waited for the lock.
            return
        print(f"Installing Kaldi and SoX into {prefix}; this happens once.", file=sys.stderr)
        try:
            asyncio.run(_install_packages(prefix))
        except Exception as error:  # Rattler's errors share no other base class.
            raise BweError(
                f"cannot install Kaldi from conda-forge ({format_one_line(error)}); "
                "check the network, or set KALDI_ROOT to your own build"
            ) from None
        marker_path.write_text(expected_marker)


async def _install_packages(prefix: Path) -> None:
    from rattler import VirtualPackage, install, solve

    records = await solve(["conda-forge"], PACKAGE_SPECS, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)
