"""The link that guest.sh lays between rxe0, where KV is read, and rxe1, where it is offered."""

import subprocess
from pathlib import Path

READER, SENDER = ({"UCX_NET_DEVICES": f"rxe{end}:1"} for end in (0, 1))
PACKET_BYTES = 4096
BURST_BYTES = 64 << 10


def _run(command):
    subprocess.run(command.split(), check=True)


class Wire:
    """Its counts are of what has reached the reader since it was made, or slowed."""

    def __init__(self):
        self._before = self._counts()

    @property
    def bytes(self):
        return self._counts()[0] - self._before[0]

    @property
    def packets(self):
        return self._counts()[1] - self._before[1]

    def _counts(self):
        files = ("net/wire0/statistics/rx_bytes", "infiniband/rxe0/ports/1/hw_counters/rcvd_pkts")
        return [int(Path("/sys/class", file).read_text()) for file in files]

    def slow(self):
        """After a burst it only trickles, so a larger read stays under way on any machine."""
        _run(f"tc qdisc replace dev port0 root tbf rate 64kbit burst {BURST_BYTES} limit 20000")
        self._before = self._counts()

    def is_in_mid_read(self):
        return self.bytes > BURST_BYTES / 2

    def cut(self):
        """The sender's port loses its carrier, as when its cable is pulled."""
        _run("ip link set port1 down")

    def mend(self):
        _run("tc qdisc replace dev port0 root pfifo limit 10000")
        _run("ip link set port1 up")
