#!/usr/bin/env bash
# Three Ray hosts and an S3 server on a bridge with no route out; then runs "$@" on the bridge's side.
# Run it under `unshare -rnmpf --mount-proc`, which also ends every process with it. Needs ROOT, an empty folder.
set -euo pipefail
NET=10.77.0

mount -t tmpfs none /run
ip link set lo up
ip link add bridge type bridge
ip addr add $NET.1/24 dev bridge
ip link set bridge up

mkdir "$ROOT/s3" "$ROOT/disk"
weed server -s3 -dir="$ROOT/s3" -ip=$NET.1 -master.telemetry=false -master.volumeSizeLimitMB=64 -volume.max=32 \
  >"$ROOT/s3.log" 2>&1 &

until_true() {
  for _ in $(seq 120); do "$@" >/dev/null 2>&1 && return; sleep 1; done
  echo "never true: $*" >&2
  return 1
}

# Each host has its own disk and shared memory, at the same paths.
start_host() {
  local n=$1
  shift
  ip netns add host$n
  ip link add to$n type veth peer name eth0 netns host$n
  ip link set to$n master bridge up
  ip -n host$n addr add $NET.$n/24 dev eth0
  ip -n host$n link set eth0 up
  ip -n host$n link set lo up
  TMPDIR="$ROOT/disk" ip netns exec host$n sh -c \
    'mount -t tmpfs none "$TMPDIR" && mount -t tmpfs none /dev/shm && exec "$@"' sh \
    ray start --block --node-ip-address $NET.$n --num-cpus 1 --object-store-memory 200000000 "$@" \
    >"$ROOT/host$n.log" 2>&1 &
}

start_host 11 --head --dashboard-host $NET.11 --temp-dir "$ROOT/disk"
until_true ray job list --address http://$NET.11:8265
start_host 12 --address $NET.11:6379
start_host 13 --address $NET.11:6379
until_true grep -q "Ray runtime started" "$ROOT/host12.log"
until_true grep -q "Ray runtime started" "$ROOT/host13.log"
until_true python -c "import s3fs; s3fs.S3FileSystem().mkdir('graphs')"

RAY_ADDRESS=http://$NET.11:8265 "$@"
