#!/usr/bin/env bash
# Run a one-node Slurm cluster on loopback, from Debian's slurm-wlm, until standard input closes.
# Once it is up, this prints the variable that its clients need.
set -euo pipefail
(($# == 1)) || { echo "Usage: $0 <empty directory>" >&2 && exit 2; }
dir=$1 PATH=$PATH:/usr/sbin
export SLURM_CONF=$dir/slurm.conf
find_free_port() { python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'; }

mkdir -p "$dir/state" "$dir/spool"
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$(find_free_port)
SlurmdPort=$(find_free_port)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$dir/munge
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=2
ReturnToService=2
NodeName=node NodeAddr=127.0.0.1 CPUs=$(($(nproc) > 4 ? $(nproc) : 4)) RealMemory=64000
PartitionName=main Nodes=node MaxTime=1-0 Default=YES State=UP
END
(umask 077 && head -c 128 /dev/urandom >"$dir/key")

trap 'scancel --user "$(id -un)" || true; kill $(jobs -p); wait' EXIT
munged --foreground --force --socket "$dir/munge" --key-file "$dir/key" \
  --pid-file "$dir/munge.pid" --seed-file "$dir/seed" &>"$dir/munged.log" &
for _ in {1..50}; do [[ -S $dir/munge ]] || sleep 0.1; done
slurmctld -D &>"$dir/slurmctld.log" &
slurmd -D -N node &>"$dir/slurmd.log" &
until [[ $(sinfo --noheader --format=%T 2>/dev/null) == idle ]]; do
  ((SECONDS < 60)) || { tail "$dir"/*.log >&2 && exit 1; }
  sleep 0.5
done
echo "SLURM_CONF=$SLURM_CONF"
cat >/dev/null
