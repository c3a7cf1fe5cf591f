#!/usr/bin/env bash
# Launch the planned jobs of one step through $cmd.
set -euo pipefail
recipe_root=$(cd "$(dirname "$0")/.." && pwd)
usage="Usage: $0 [--nj N] [--cmd CMD] [--threads N] [--processes N] <work-dir> <step> <attempt> <log>"
options="nj cmd threads processes"
nj=1
cmd=run.py
threads=1   # Per process.
processes=1 # Per job. Above 1, each job runs under torchrun.
. "$recipe_root/path.sh"
. "$recipe_root/utils/parse_options.sh"
(($# == 4)) || die "$usage"
work_dir=$1 step_name=$2 attempt_id=$3 log_name=$4
cmd=${cmd#utils/} # utils/ is on PATH.

python_cmd=(env {OMP,OPENBLAS}_NUM_THREADS="$threads" python3 -P)
((processes == 1)) ||
  python_cmd+=(-m torch.distributed.run --standalone --nproc-per-node "$processes")

# Pass only relative paths, because $cmd would substitute any JOB in the work dir's path.
# .jobs contains the path.sh and conf/ that Kaldi's launchers expect.
cd "$work_dir/.jobs"
# shellcheck disable=SC2086 # $cmd includes options, so it must be word-split.
exec $cmd --num-threads $((threads * processes)) JOB=1:"$nj" "../exp/log/$log_name.JOB.log" \
  "${python_cmd[@]}" -m bwe.recipe job .. "$step_name" "$attempt_id" JOB
