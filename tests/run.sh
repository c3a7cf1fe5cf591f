#!/usr/bin/env bash
# Set up on first use, then lint, check types and test. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
utils/setup.sh dev
. ./path.sh
utils/install_kaldi.py .kaldi

ruff check .
ruff format --check .
mypy
lint-imports >/dev/null || lint-imports
shellcheck --external-sources --source-path=. ./*.sh {steps,utils,tests}/*.sh egs/*/*.sh .ci/run
pytest --numprocesses 2 --dist worksteal "$@"
