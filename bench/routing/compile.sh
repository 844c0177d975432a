#!/usr/bin/env bash
# Copies the project to a folder and compiles the simulator's inner loop there with mypyc. Run the
# benchmarks from that folder: their results are the same, and come sooner.
# Run it again after a change. It rebuilds routing/ and the simulator apart, and only if changed.
set -euo pipefail
folder=${1:?usage: [PYTHON=python3.13] bench/routing/compile.sh FOLDER}
root=$(cd "$(dirname "$0")/../.." && pwd)
mkdir -p "$folder"
cd "$folder"
if [[ -n $(ls -A) && ! -d .built ]]; then
  echo "$folder holds other files. Name an empty folder, or one that this script made." >&2
  exit 2
fi
mkdir -p .built
rm -rf pdrouter kvtransfer bench ./*__mypyc.*
tar -C "$root" --exclude=__pycache__ -c pdrouter kvtransfer bench | tar -x
touch bench/peer_rules/__init__.py
export MYPYC_OPT_LEVEL=${MYPYC_OPT_LEVEL:-2} MYPYC_DEBUG_LEVEL=0 # Quicker to build than the defaults.
export PYTHONPATH=
python=${PYTHON:-python}

build() {
  local name=$1 digest
  shift
  digest=$({ "$python" -VV && cat "$@"; } | sha256sum | cut -c1-16)
  if [[ ! -f .built/$name-$digest.tar ]]; then
    rm -rf build/lib.* ".built/$name"-*
    "$python" -m mypyc --ignore-missing-imports --follow-imports=silent "$@" >".built/$name.log" 2>&1 ||
      { cat ".built/$name.log" >&2 && exit 1; }
    tar -C build/lib.* -cf ".built/$name-$digest.tar" .
  fi
  tar -xf ".built/$name-$digest.tar"
}

build simulator pdrouter/simulate/{clock,memory,links,engine,replicas,run}.py pdrouter/hardware/timer.py \
  bench/peer_rules/peer_rules.py bench/routing/{peers,thunderagent}.py
# mypyc cannot compile msgspec's structs.
mapfile -t routing < <(grep -rL --include='[a-z]*.py' Struct pdrouter/routing | grep -v exact | sort)
build routing "${routing[@]}"
