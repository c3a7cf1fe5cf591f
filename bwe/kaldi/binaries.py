"""Locating and running Kaldi's programs."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bwe.errors import BweError

_REQUIRED_PROGRAMS = (
    "compute-mfcc-feats",
    "nnet3-xvector-compute",
    "ivector-plda-scoring",
    "transform-vec",
)


@dataclass(frozen=True)
class Kaldi:
    """A Kaldi installation. `root` is a built source tree or a prefix; commands run in `cwd`."""

    root: Path
    cwd: Path = Path()

    @property
    def search_path(self) -> str:
        """The PATH under which commands run."""
        directories = [*sorted(self.root.glob("src/*bin")), self.root / "bin"]
        return os.pathsep.join([*map(str, directories), os.environ["PATH"]])

    def require_programs(self) -> None:
        for name in _REQUIRED_PROGRAMS:
            if not Path(shutil.which(name, path=self.search_path) or "").is_relative_to(self.root):
                raise BweError(
                    f"{self.root}: has no {name} in bin/ or src/*bin/; build Kaldi there, "
                    "or unset KALDI_ROOT to use conda-forge's build"
                )

    def run_script(self, script: str, stdin_chunks: Iterable[bytes] = ()) -> str:
        """Run a bash script, and copy its output to stderr. Return its first error or warning.

        The result is "" if there is neither. A non-zero exit status raises `BweError`.
        """
        with tempfile.TemporaryFile() as log:
            with (
                subprocess.Popen(
                    ["bash", "-e", "-o", "pipefail", "-c", script],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    cwd=self.cwd,
                    env=os.environ | {"PATH": self.search_path, "LC_ALL": "C"},
                ) as process,
                suppress(BrokenPipeError),
            ):
                assert process.stdin
                process.stdin.writelines(stdin_chunks)
            log.seek(0)
            lines = log.read().decode(errors="replace").splitlines()
        print(*lines, sep="\n", file=sys.stderr)
        error_lines = [line for line in lines if line.startswith(("error:", "ERROR", "ASSERT"))]
        if process.returncode:
            raise BweError(f"Kaldi failed: {[*error_lines, *lines[-1:], script][0]}")
        return [*error_lines, *(line for line in lines if line.startswith("WARNING")), ""][0]


def require_all_keys(
    expected_keys: Collection[str], actual_keys: Collection[str], output_name: str, warning: str
) -> None:
    """Raise `BweError` if a key is missing: Kaldi exits with 0 after dropping a clip or a trial."""
    if missing_keys := [key for key in expected_keys if key not in actual_keys]:
        raise BweError(
            f"Kaldi produced no {output_name} for {len(missing_keys)} of {len(expected_keys)}, "
            f"the first being {missing_keys[0]!r}{warning and f' ({warning})'}; fix or remove it"
        )
