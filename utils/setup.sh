#!/usr/bin/env bash
# Install the project into .venv, unless that is up to date. With `dev`, add the test tools;
# with `kaldi`, the Kaldi installer.
# BWE_TORCH selects a build from PyTorch's package index, such as cpu or cu126.
set -euo pipefail
cd "$(dirname "$0")/.."
pip_extra=${1:-run}
record_path=.venv/installed.$pip_extra
expected_fingerprint="$PWD $(cksum <pyproject.toml)"
torch_build=${BWE_TORCH:-}
has_torch_build() { [[ -z $torch_build ]] || grep -qsxF -- "$torch_build" .venv/torch-build; }
is_up_to_date() {
  [[ -f $record_path && $(<"$record_path") == "$expected_fingerprint" ]] && has_torch_build
}
! is_up_to_date || exit 0

python_version=$(<.python-version) # The latest version that ONNX Runtime is built for.
python=${PYTHON:-python$python_version}
is_supported_python() {
  "$1" -c "import sys, ensurepip; sys.exit(sys.version_info < (${python_version/./, }))" 2>/dev/null
}
is_supported_python "$python" || {
  echo "error: $python is not Python $python_version with venv;" \
    "install that, or set PYTHON to one" >&2
  exit 1
}
# pesq has no wheels, so it needs a C compiler and the Python headers.
"$python" - <<'EOF' || exit 1
import os, shutil, sys, sysconfig
compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc").split()[0]
if not shutil.which(compiler):
    sys.exit(f"error: the C compiler {compiler} is missing; install it (Debian: gcc), or set CC")
if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
    sys.exit("error: Python's headers are missing; install them (Debian: python3.14-dev)")
EOF
[[ -w . ]] || {
  echo "error: $PWD is not writable, so .venv cannot be created;" \
    "clone into a writable directory" >&2
  exit 1
}
# Serialise concurrent installs. On NFS, an exclusive lock requires a file opened for writing.
mkdir -p .venv
exec 8>>.venv/lock
"$python" -c 'import fcntl; fcntl.flock(8, fcntl.LOCK_EX)'
! is_up_to_date || exit 0
echo "Installing into $PWD/.venv; this happens once." >&2
# Packages installed for an older Python are incompatible.
is_supported_python .venv/bin/python || rm -rf .venv/{bin,lib,pyvenv.cfg,torch-build,installed.*}
"$python" -m venv .venv
install_packages() { .venv/bin/python -m pip install --quiet --disable-pip-version-check "$@" >&2; }
# Keep an existing PyTorch, so that users can preinstall the build for their GPU.
if ! has_torch_build || ! .venv/bin/python -c 'import torch' 2>/dev/null; then
  torch_args=("torch==2.16.0")
  if [[ -n $torch_build ]]; then # Not every build has every release, so install its latest.
    torch_args=(--force-reinstall --index-url "https://download.pytorch.org/whl/$torch_build")
    torch_args+=("torch<3")
  else
    echo "PyPI's PyTorch for Linux is the CUDA 13 build, of several GB. For another, stop this" \
      "and set BWE_TORCH: cpu is the smallest, and cu126 supports the V100." >&2
  fi
  # Without --quiet, pip shows each download.
  .venv/bin/python -m pip install --disable-pip-version-check "${torch_args[@]}" >&2
  echo "$torch_build" >.venv/torch-build
fi
case $pip_extra in
  dev) install_packages -e '.[dev,kaldi,mos]' ;;
  kaldi) install_packages -e '.[kaldi]' ;;
  *) install_packages -e . ;;
esac
.venv/bin/python -m compileall -q bwe # As pip does for a wheel.
echo "$expected_fingerprint" | tee .venv/installed.run >"$record_path"
