# shellcheck shell=bash
# Job launchers; see docs/grid.md. Kaldi's run.pl, slurm.pl and queue.pl also work here.
# train_cmd runs features, extraction, scoring and quality. cuda_cmd runs training.
grid=${BWE_GRID:-local} # local, slurm or sge

case $grid in
  local) export train_cmd="run.py" cuda_cmd="run.py --gpu 1" ;; # Falls back to the CPU.
  slurm) export train_cmd="slurm.py --mem 4G" cuda_cmd="slurm.py --mem 8G --gpu 1" ;;
  sge) export train_cmd="sge.py --mem 4G" cuda_cmd="sge.py --mem 8G --gpu 1" ;;
  *) echo "error: cmd.sh: the grid cannot be '$grid'; choose local, slurm or sge" >&2 && false ;;
esac
# Uncomment to extract on the grid's GPUs too. Local extraction uses a GPU if one is available.
# export extract_cmd=$cuda_cmd
