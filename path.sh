# shellcheck shell=bash
# Source this to put `bwe`, the project's `python` and utils/ first on PATH.
BWE_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]:-$0}")" && pwd)
[ -f "$BWE_ROOT/steps/run_step.sh" ] || BWE_ROOT=$PWD # POSIX sh has no BASH_SOURCE.
export BWE_ROOT
# `bwe run` sets BWE_BIN to the bin directory of its Python environment.
export PATH="${BWE_BIN:-$BWE_ROOT/.venv/bin}:$BWE_ROOT/utils:$PATH"
