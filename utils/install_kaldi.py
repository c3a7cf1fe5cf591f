#!/usr/bin/env python3
"""Install conda-forge's Kaldi and SoX into the directory argv[1], unless already installed."""

import sys
from pathlib import Path

from bwe.errors import exit_on_error
from bwe.kaldi.install import install_kaldi

with exit_on_error():
    install_kaldi(Path(sys.argv[1]).absolute())
