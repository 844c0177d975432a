#!/bin/sh
# Test the Helm chart and discovery against a real Kubernetes control plane, and the chart's flags
# against the engines' parsers. Arguments go to pytest. Needs x86-64 Linux, unshare and ip.
set -eu
cd "$(dirname "$0")/../.."

python=${VENV:-.venv}/bin/python

fail() { echo "$0: $1" >&2; exit 2; }
[ -x "$python" ] || fail "$python is missing. Run: make test-cluster"
PATH=$PATH:/usr/sbin:/sbin
unshare --map-root-user --net ip link set lo up ||
    fail "cannot make a network namespace. Install util-linux and iproute2, and allow user namespaces."

tests/cluster/install.sh
[ -x .venv-vllm/bin/python ] || tests/real_vllm/run.sh --collect-only --quiet

# Everything runs where the only network is loopback, and ends with the namespace's first process.
exec unshare --map-root-user --net --pid --mount-proc --kill-child sh -c \
    'ip link set lo up && "$@"' sh \
    "$python" -m pytest tests/cluster -rP --show-capture=stdout "$@"
