#!/bin/sh
# Install helm, a control plane and SGLang's parser in .venv-cluster, unless they are there.
set -eu
cd "$(dirname "$0")/../.."

python=${VENV:-.venv}/bin/python
tools=$PWD/.venv-cluster
packages="kubernetes-server=1.34 kubernetes-helm=4 etcd docker-compose"
sglang="sglang==0.5.23"

fail() { echo "$0: $1" >&2; exit 2; }
if [ "$packages $sglang" != "$(cat "$tools/.pins" 2>/dev/null)" ]; then
    conda=$(command -v micromamba || command -v mamba || command -v conda) ||
        fail "kube-apiserver, etcd and helm come from conda-forge. Install micromamba or conda."
    rm -rf "$tools"
    # shellcheck disable=SC2086
    "$conda" create --quiet --yes --prefix "$tools" --override-channels --channel conda-forge $packages
    # Only its argument parser is used, which needs none of its gigabytes of dependencies.
    "$python" -m pip install --quiet --disable-pip-version-check --no-deps --no-compile \
        --only-binary :all: --target "$tools/sglang" "$sglang"
    echo "$packages $sglang" >"$tools/.pins"
fi
