#!/usr/bin/env bash
# Copies the project to a folder and compiles the simulator's inner loop there with mypyc. Run the
# comparison from that folder: its results are the same, and come three to five times sooner.
set -euo pipefail
folder=${1:?usage: bench/routing/compile.sh FOLDER}
mkdir -p "$folder"
root=$(cd "$(dirname "$0")/../.." && pwd)
cp -r "$root"/{pdrouter,kvtransfer,bench,bench/peer_rules/peer_rules.py} "$folder"
cd "$folder"
# mypyc cannot compile msgspec's structs.
mapfile -t routing < <(grep -rL --include='[a-z]*.py' Struct pdrouter/routing | grep -v exact)
export MYPYC_OPT_LEVEL=2 MYPYC_DEBUG_LEVEL=0 # Quicker to build than the defaults.
mypyc --ignore-missing-imports "${routing[@]}" pdrouter/simulate/{clock,memory,links,engine,run}.py \
  pdrouter/hardware/timer.py peer_rules.py
