#!/usr/bin/env bash
# Run a one-node Grid Engine cell, from Debian's gridengine-*, until standard input closes.
# Once it is up, this prints the variables that its clients need. Only this host may submit.
set -euo pipefail
(($# == 1)) || { echo "Usage: $0 <empty directory>" >&2 && exit 2; }
dir=$1 common=$1/default/common debian=/var/lib/gridengine PATH=/usr/lib/gridengine:$PATH
find_free_port() { python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'; }
variables=("SGE_ROOT=$dir" SGE_CELL=default "SGE_QMASTER_PORT=$(find_free_port)" "SGE_EXECD_PORT=$(find_free_port)")
export "${variables[@]}"

mkdir -p "$common" "$dir"/spool/{spooldb,qmaster/job_scripts,execd}
ln -s "$debian"/{bin,lib,util,utilbin} "$dir"
sed "s|/var/spool/gridengine|$dir/spool|; s|^admin_user .*|admin_user none|" \
  /usr/share/gridengine/default-bootstrap >"$common/bootstrap"
echo localhost >"$common/act_qmaster"
echo "localhost $(hostname)" >"$common/host_aliases"
set_fields() { sed -E "$(printf 's|^(%s) .*|\\1 %s|;' "$@")"; } # <name> <value> ...
{
  /usr/share/gridengine/scripts/init_cluster "$dir" default "$dir/spool/spooldb" "$(id -un)"
  # With no login shell, the user's profile cannot delay a job or make it fail.
  set_fields execd_spool_dir "$dir/spool/execd" min_uid 0 min_gid 0 load_report_time 00:00:02 \
    login_shells none </usr/share/gridengine/default-configuration >"$dir/global"
  spooldefaults configuration "$dir/global"
} >&2

# The master (job 1) takes 10 s to shut down on SIGTERM, and its state is not needed again.
trap 'qdel -u "$(id -un)" >&2 || true; kill %2 && wait %2 || true; kill -KILL %1; wait' EXIT
wait_until() { until "$@" &>/dev/null; do ((SECONDS < 60)) || exit 1; sleep 0.5; done; }
SGE_ND=1 sge_qmaster &>"$dir/qmaster.log" &
wait_until qconf -sh
{
  qconf -as localhost
  qconf -ssconf | set_fields schedule_interval 0:0:1 flush_submit_sec 1 flush_finish_sec 1 >"$dir/scheduler"
  qconf -Msconf "$dir/scheduler"
  qconf -sq | set_fields qname main hostlist localhost slots 4 pe_list NONE load_thresholds NONE >"$dir/queue"
  qconf -Aq "$dir/queue"
} >&2
SGE_ND=1 sge_execd &>"$dir/execd.log" &
wait_until qsub -w v -b y true
echo "${variables[@]}"
cat >/dev/null
