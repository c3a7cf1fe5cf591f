#!/usr/bin/env python3
"""Copy a data dir, with a piped bandwidth extender on each line of wav.scp."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"

if __name__ == "__main__":
    if VENV.exists() and not VENV.samefile(sys.prefix):  # path.sh was not sourced.
        os.execv(VENV / "bin/python", [str(VENV / "bin/python"), *sys.argv])

    from bwe.errors import exit_on_error
    from bwe.jobs.process import configure_process

    configure_process()
    from bwe.cli.extend import apply

    with exit_on_error():
        apply(obj=ROOT / "conf/bwe.conf")
