#!/usr/bin/env bash
# Measure how 8 kHz audio degrades 16 kHz speaker verification, and how much of that degradation
# bandwidth extension recovers.
#
# It follows Kaminishi, Miyamoto, Shiota and Kiya, "Investigation on Blind Bandwidth Extension with
# a Non-Linear Function and its Evaluation of x-Vector-Based Speaker Verification" (Interspeech
# 2019). docs/glossary.md defines UP, Down, Org and the conditions A-J.
# Paths in the stage comments are relative to the work dir.
set -euo pipefail
recipe_root=$(cd "$(dirname "$0")" && pwd)
# Contains the user's conf/, cmd.sh and work/. `bwe run` sets BWE_HOME.
root_directory=${BWE_HOME:-$recipe_root}
[[ -z ${BWE_HOME:-} ]] || BASH_ARGV0="bwe run"
usage="Usage: $0 [options]
Example: $0 --corpus ~/speech --extractor model.onnx --channel g711,amr

  --eg NAME          demo (synthetic speakers; the default), folder, librispeech, voxceleb or sitw
  --corpus DIR       your <speaker>/<session>/<clip> tree, calls or Kaldi data dirs, which
                     implies --eg folder; for the other egs, the parent directory of their corpora
  --work-dir DIR     directory for all outputs (default: under work/)
  --stage N          first stage, 0-10; earlier ones must be up to date
  --stop-stage N     last stage
  --nj N             parallel jobs (default: one per CPU)
  --bwe-config FILE  overrides the options in conf/bwe.conf
  --conf-dir DIR     overrides the options in conf/*.conf, as conf/paper does; may be repeated
  --engine NAME      native (the default), or kaldi for Kaldi's binaries
  --extractor NAME   tdnn (the default), ivector, resnet34 or se-res2net;
                     or an ONNX file, hf:OWNER/REPO, a Kaldi model or a work dir.
                     Repeat it to compare models in one table
  --channel NAMES    such as g711,gsm,amr; overrides that option in conf/recipe.conf; may be repeated
  --skip-bad-clips true
                     skips and lists clips that are unreadable or contain no speech"
options="eg corpus work_dir stage stop_stage nj bwe_config conf_dir engine extractor channel"
options+=" skip_bad_clips"
overridable_options="stage stop_stage nj" # These do not affect the results.
eg='' corpus='' work_dir='' bwe_config='' skip_bad_clips='' extractor=() channel=() conf_dir=()
stage=0 stop_stage=10 nj=$(getconf _NPROCESSORS_ONLN) engine=native
. "$recipe_root/utils/parse_options.sh"
(($# == 0)) || die "unexpected argument $1; $0 --help lists the options"
[[ "$stage $stop_stage" =~ ^([0-9]|10)\ ([0-9]|10)$ && $stage -le $stop_stage ]] ||
  die "--stage and --stop-stage must be from 0 to 10, in that order; got $stage and $stop_stage"
[[ $nj =~ ^[1-9][0-9]{0,3}$ ]] || die "--nj must be an integer from 1 to 9999; got $nj"
channels=$(IFS=, && echo "${channel[*]-}")

pip_extra=run
[[ $engine != kaldi || -n ${KALDI_ROOT:-} ]] || pip_extra=kaldi
[[ -n ${BWE_BIN:-} ]] || "$recipe_root/utils/setup.sh" $pip_extra
. "$recipe_root/path.sh"
. "$recipe_root/cmd.sh"
# shellcheck source=cmd.sh
[[ ! -f $root_directory/conf/bwe.conf || ! -f $root_directory/cmd.sh ]] ||
  . "$root_directory/cmd.sh"
export PYTHONUTF8=1 # File names in tables are UTF-8 under any locale.

# The stages below only register steps. One process then runs their stale tasks, in order.
step_args=()
begin_stage() { # <number> <title>: succeeds unless <number> is greater than --stop-stage
  current_stage=$1 stage_title=$2
  ((current_stage <= stop_stage))
}
add_step() { # <name> [<cmd>]: without <cmd>, the step runs in process and launches no jobs
  step_args+=(--step "$current_stage" "$stage_title" "$1" "${2:-}")
}

# Reads the corpus. Writes data/{train,dev,eval}, the trials of dev and eval, and data/sounds.
if begin_stage 0 "prepare data"; then
  add_step voices "$train_cmd" # Generates the demo's synthetic speakers.
  add_step screen "$train_cmd" # Finds all clips that are unreadable or contain no speech.
  add_step prepare
  add_step bands "$train_cmd" # Detects real narrowband calls in a user's corpus.
fi

# Reads data/{dev,eval}. Writes a copy for each channel and method, such as data/eval_nbwe.
if begin_stage 1 "narrowband and extended data dirs"; then
  # Only wav.scp is written: each line pipes its audio through a channel and an extender.
  add_step bandwidth
  add_step external "$train_cmd" # Custom methods run once, and their output audio is stored.
fi

# Reads data/train and data/sounds. Writes data/train_aug: speed, noise and reverberation.
if begin_stage 2 "augmentation"; then
  add_step augment
  # The channel is applied last: in a real call, reverberation and noise precede transmission.
  add_step narrow-training
fi

# Reads each wav.scp. Writes feats.scp and vad.scp beside it. An ONNX model needs neither.
if begin_stage 3 "features and VAD"; then
  add_step features "$train_cmd"
fi

# Reads the features of data/train_aug. Writes exp/wide/model.safetensors, and exp/narrow.
if begin_stage 4 "train extractors"; then
  # One at 16 kHz, one at 8 kHz for Down, and any on mixed bandwidths.
  add_step train "$cuda_cmd"
  add_step ubm "$train_cmd" # These three train i-vectors.
  add_step statistics "$train_cmd"
  add_step ivector "$train_cmd"
  add_step import # Replaces training if --extractor is a path.
  add_step export # For Kaldi, or as ONNX.
  add_step adapt "$cuda_cmd" # For the method student.
fi

# Reads a model and each data dir. Writes exp/wide/xvectors_<data>/xvector.scp.
if begin_stage 5 "extract x-vectors"; then
  add_step extract "${extract_cmd:-$train_cmd}"
  add_step student-extract "${extract_cmd:-$train_cmd}"
fi

# Reads the training embeddings. Writes mean.vec, transform.mat (LDA) and plda beside the model.
if begin_stage 6 "train back ends"; then
  add_step backend "$train_cmd"
fi

# Reads embeddings and trials. Writes exp/scores/<condition>/, and exp/results/eer.tsv.
if begin_stage 7 "score"; then
  add_step diarise "$train_cmd" # Calls and SITW's multi tests: exp/wide/parties_<data>/.
  add_step score "$train_cmd"
  add_step eer-table
fi

# Reads eval, original and extended. Writes exp/results/quality.tsv: PESQ, STOI and lsd.
if begin_stage 8 "quality"; then
  add_step quality "$train_cmd"
  add_step quality-table
  add_step mos "$train_cmd"
  add_step mos-table
fi

# Reads the tables. Writes exp/results/report.html, and exp/wide/compare for likelihood ratios.
if begin_stage 9 "report, and the sets of bwe compare"; then
  add_step compare-sets "$train_cmd"
  add_step report
fi

# Writes exp/results/{reducers,forensic,noise}.tsv, following the papers in docs/papers.md.
if begin_stage 10 "optional studies enabled in conf/recipe.conf"; then
  add_step reducers "$cuda_cmd"
  add_step reducer-table

  add_step forensic "$train_cmd"
  add_step forensic-table "$train_cmd"

  add_step enhancers "$cuda_cmd"
  add_step noisy-copies
  for name in features extract score mos; do add_step "noisy-$name" "$train_cmd"; done
  add_step noise-table
  add_step noisy-mos-table

  add_step full-report # Replaces the report of stage 9 if any study is enabled.
fi

exec python3 -P -m bwe.recipe run "$root_directory" "${step_args[@]}" \
  --stage "$stage" --nj "$nj" --cmd "$train_cmd" --cmd "$cuda_cmd" --engine "$engine" \
  ${eg:+--eg "$eg"} ${corpus:+--corpus "$corpus"} ${work_dir:+--work-dir "$work_dir"} \
  ${extractor[@]+"${extractor[@]/#/--extractor=}"} ${channels:+--channel "$channels"} \
  ${skip_bad_clips:+--skip-bad-clips "$skip_bad_clips"} \
  ${bwe_config:+--bwe-config "$bwe_config"} ${conf_dir[@]+"${conf_dir[@]/#/--conf-dir=}"}
