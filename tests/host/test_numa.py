import os
import subprocess
import sys
from itertools import accumulate, pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdrouter.host import numa
from pdrouter.host.cores import Share, divide

TWO = {0: frozenset(range(4)), 1: frozenset(range(4, 8))}
INTERLEAVED = {0: frozenset({0, 2, 4, 6}), 1: frozenset({1, 3, 5, 7})}


def sysfs_with(root, **cpulists):
    for node, text in cpulists.items():
        (root / "devices/system/node" / node).mkdir(parents=True)
        (root / "devices/system/node" / node / "cpulist").write_text(f"{text}\n")
    return root


def test_reads_the_nodes_that_have_cores(tmp_path):
    sysfs = sysfs_with(tmp_path, node0="0-1,8", node10="3", node2="", node3="x")
    assert numa.read_nodes(sysfs) == {0: {0, 1, 8}, 10: {3}}
    assert numa.read_nodes(tmp_path / "missing") == {}


@pytest.mark.parametrize(
    ("cores", "workers", "nodes", "want"),
    [
        pytest.param(range(8), 2, INTERLEAVED, [(0, 2, 4, 6), (1, 3, 5, 7)], id="interleaved"),
        pytest.param(range(8), 3, TWO, [(0, 1), (2, 3), (4, 5, 6, 7)], id="odd-count"),
        pytest.param(range(3, 8), 1, TWO, [(4, 5, 6, 7)], id="one-takes-the-larger-node"),
        pytest.param(range(3, 8), 2, TWO, [(4, 5), (6, 7)], id="a-lone-core-stays-idle"),
        pytest.param(range(2, 8), 2, TWO, [(2, 3), (4, 5, 6, 7)], id="a-tie-uses-both-nodes"),
        pytest.param(range(5), 2, {}, [(0, 1), (2, 3, 4)], id="unknown-topology"),
    ],
)
def test_up_divides_cores_by_node(cores, workers, nodes, want):
    assert divide(cores, workers, nodes) == [Share(share, len(share)) for share in want]


def test_more_workers_than_cores_are_not_pinned():
    assert divide([0, 4], 3, TWO) == [Share((), 1)] * 3


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.data())
def test_shares_are_disjoint_and_never_straddle(sizes, data):
    spans = pairwise(accumulate(sizes, initial=0))
    nodes = {node: frozenset(range(*span)) for node, span in enumerate(spans)}
    cores = data.draw(st.sets(st.integers(0, sum(sizes) - 1), min_size=1))
    workers = data.draw(st.integers(1, len(cores)))
    shares = numa.divide(cores, workers, nodes)
    used = [core for share in shares for core in share]
    assert len(shares) == workers
    assert len(used) == len(cores.intersection(used))
    assert all(numa.node_of(share, nodes) is not None for share in shares)


def pin_in_a_child(node, sysfs):
    code = (
        "import os, pathlib, sys; from pdrouter.host import numa\n"
        "numa.pin_to_node(int(sys.argv[1]), pathlib.Path(sys.argv[2]))\n"
        "print(sorted(os.sched_getaffinity(0)), flush=True)\n"
        "os.execlp('head', 'head', '-1', '/proc/self/numa_maps')"
    )
    command = [sys.executable, "-c", code, str(node), sysfs]
    return subprocess.run(command, capture_output=True, text=True, check=False)


on_linux = pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="needs NUMA Linux")


@on_linux
def test_pins_cores_and_memory(tmp_path):
    core = max(os.sched_getaffinity(0))
    node = numa.node_of([core], numa.read_nodes())
    done = pin_in_a_child(node, sysfs_with(tmp_path, **{f"node{node}": core}))
    assert done.stdout.startswith(f"[{core}]\n")
    # A container may forbid the call, but then it must be said.
    assert (f"prefer:{node}" in done.stdout) != ("set_mempolicy was refused" in done.stderr)


@on_linux
def test_a_refusal_by_the_kernel_is_a_message(tmp_path):
    core = max(os.sched_getaffinity(0))
    done = pin_in_a_child(900, sysfs_with(tmp_path, node900=core))
    assert done.returncode == 0
    assert done.stdout.startswith(f"[{core}]\n")
    assert "memory is not pinned to NUMA node 900" in done.stderr


@on_linux
@pytest.mark.parametrize("node", [1, 7])
def test_a_node_without_our_cores_is_a_usage_error(tmp_path, node):
    sysfs = sysfs_with(tmp_path, node0=max(os.sched_getaffinity(0)), node1="99999")
    with pytest.raises(numa.UsageError, match=f"no core on NUMA node {node}. Choose from: 0"):
        numa.pin_to_node(node, sysfs)


def test_a_system_without_nodes_runs_unpinned(tmp_path, caplog):
    assert numa.pin_to_node(0, tmp_path) == frozenset()
    assert "lists no nodes" in caplog.text
