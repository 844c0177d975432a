"""`python -m pdrouter.local.child CORES ARGS...`: a command that cannot outlive its parent.

The parent holds this process's standard input open. However the parent ends, SIGKILL included,
the kernel closes it.
"""

import os
import sys
import threading

from pdrouter.cli.main import main
from pdrouter.host import numa


def _exit_with_parent() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


def _pin(cores: frozenset[int]) -> None:
    numa.pin_cores(cores)
    nodes = numa.read_nodes()
    if len(nodes) > 1 and (node := numa.node_of(cores, nodes)) is not None:
        numa.prefer_memory_of(node)


if __name__ == "__main__":
    if sys.argv[1]:
        _pin(numa.parse_cores(sys.argv[1]))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    main(sys.argv[2:])
