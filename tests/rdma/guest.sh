#!/bin/bash
# In the guest: two Soft-RoCE devices on one switch, and then pytest.
set -euo pipefail
grep -qw pdrouter.rdma_guest /proc/cmdline || { echo "$0 runs only in the guest of make test-rdma." >&2; exit 2; }
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root LANG=C.UTF-8

ip link set lo up
ip link add switch up type bridge mcast_snooping 0
for end in 0 1; do
  ip link add wire$end mtu 9000 type veth peer name port$end mtu 9000
  ip link set port$end master switch up
  # Both ends are one kernel's, which would otherwise drop packets from its own addresses.
  echo 1 >/proc/sys/net/ipv4/conf/wire$end/accept_local
  ip address add 192.0.2.$((end + 1))/24 dev wire$end
  ip link set wire$end up
  rdma link add rxe$end type rxe netdev wire$end
done

# NIXL's own libibverbs cannot load the system's providers. UCX would prefer shared memory.
export LD_PRELOAD=libibverbs.so.1 UCX_TLS=rc,ud UCX_NET_DEVICES=rxe0:1 UCX_IB_GID_INDEX=1
export KVTRANSFER_TEST_TRANSPORTS=ucx PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
ulimit -l unlimited
# Without that capability the limit holds for root too, as it does in a container.
# An emulated CPU takes a minute over the imports of tests/conftest.py, and is never idle enough.
exec setpriv --bounding-set -ipc_lock "$1" -m pytest -p pytest_asyncio.plugin -p pytest_timeout \
  -p no:cacheprovider --noconftest -p tests.kvtransfer.conftest -p tests.rdma.conftest \
  -o addopts=--import-mode=importlib -o timeout=1800 --color=no -k "not an_idle_sender_sleeps" \
  -o "testpaths=tests/rdma tests/kvtransfer/test_conformance.py" -v "${@:2}"
