#!/bin/sh
# Installs what `make test-cluster` needs and this machine lacks. The tests start daemons of their own.
set -eu

if [ "$(id -u)" != 0 ]; then
    echo "make test-cluster must run as root, since it makes network namespaces and starts Slurm." >&2
    exit 1
fi

missing=
for need in ip:iproute2 unshare:util-linux munged:munge slurmctld:slurmctld slurmd:slurmd srun:slurm-client; do
    command -v "${need%:*}" >/dev/null || missing="$missing ${need#*:}"
done
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null; then
    echo "make test-cluster needs the programs of these Debian packages:$missing. Install them first." >&2
    exit 1
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
