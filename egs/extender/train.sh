#!/usr/bin/env bash
# Train the bundled weights, as WORK/neural.safetensors and WORK/cvae.safetensors.
set -euo pipefail
script_directory=$(cd "$(dirname "$0")" && pwd)
(($# == 2)) || { echo "Usage: $0 <corpus> <work>" >&2 && exit 2; }
corpus=$1 work_dir=$2

# Train the extractor whose embeddings the `neural` extender is trained to preserve.
"$script_directory/../../run.sh" --corpus "$corpus" --stop-stage 6 --work-dir "$work_dir/default"

# shellcheck source=path.sh
. "$script_directory/../../path.sh"
[[ -f $work_dir/cvae.safetensors ]] ||
  bwe train-extender --method cvae --dev "$corpus/dev" "$corpus/train" \
    "$work_dir/cvae.safetensors"
bwe train-extender --system "$work_dir/default" --sounds "$corpus" --dev "$corpus/dev" \
  --start-from neural_high --start-share 0 --steps 3400 --batch-size 12 --seconds 2 \
  --neighbours 1 --learning-rate 0.008 --weight-decay 0.05 \
  "$corpus/train" "$work_dir/neural.safetensors"
