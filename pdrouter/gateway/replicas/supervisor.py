"""`serve --processes N`: a parent that holds the sockets, passes signals on and replaces the dead.

It relays nothing. The sockets outlive the processes, so a connection that comes while one is being
replaced only waits.
"""

import asyncio
import contextlib
import logging
import math
import os
import select
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from pdrouter.config.settings import Settings
from pdrouter.errors import UsageError
from pdrouter.gateway.replicas.peers import Place

MAX_PROCESSES = 64
RESTART_SECONDS = 1.0  # The least time between two starts of one process.
REFUSED = 2  # The exit status for a UsageError.
RELOADED = signal.SIGUSR1  # From a process that has taken a new fleet file.
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, RELOADED)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Child:
    """What a new process is given. Signals are held back until `obey_parent`."""

    settings: Settings
    place: Place
    listener: socket.socket
    lifeline: int  # It can be read once the parent has gone.
    parent: int

    def obey_parent(self, drain: Callable[[], None]) -> None:
        """It may get one SIGTERM twice, from its parent and as one of a group, so only the parent
        counts them. With its parent gone it stops, or it would keep the port for ever."""
        loop = asyncio.get_running_loop()

        def orphaned() -> None:
            loop.remove_reader(self.lifeline)
            shutil.rmtree(self.place.folder, ignore_errors=True)
            drain()

        loop.add_signal_handler(signal.SIGTERM, drain)
        loop.add_reader(self.lifeline, orphaned)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)

    def note_reload(self) -> None:
        if os.getppid() == self.parent:
            os.kill(self.parent, RELOADED)


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        listeners: list[socket.socket],
        reread: Callable[[Settings], Settings] | None,
    ) -> None:
        self._settings = settings
        self._listeners = listeners
        self._reread = reread
        self._place = Place(0, len(listeners), _private_folder())
        self._children: dict[int, int] = {}  # From a pid to its process's number.
        self._due = dict.fromkeys(range(len(listeners)), 0.0)  # When each missing one may start.
        self._started: dict[int, float] = {}
        self._replaced: set[int] = set()
        self._stopping = False
        self._status = 0
        self._lifeline, self._alive = os.pipe()
        self._signals, self._wakeup = socket.socketpair()

    def run(self) -> Child | int:
        """Like `fork`, it returns in each new process. In the parent it gives the exit status."""
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        for number in SIGNALS:
            signal.signal(number, lambda *_: None)
        while self._children or self._due:
            for process in [process for process, at in self._due.items() if at <= time.monotonic()]:
                if child := self._start(process):
                    return child
            wait = min(self._due.values(), default=math.inf) - time.monotonic()
            if select.select([self._signals], [], [], None if wait > 60 else max(0, wait))[0]:
                for received in self._signals.recv(256):
                    self._obey(received)
        shutil.rmtree(self._place.folder, ignore_errors=True)
        return self._status

    def _start(self, process: int) -> Child | None:
        del self._due[process]
        self._started[process] = time.monotonic()
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        parent = os.getpid()
        if pid := os.fork():
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
            self._children[pid] = process
            return None
        signal.set_wakeup_fd(-1)
        for number in SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        os.close(self._alive)
        own = self._listeners[process]
        for other in (self._signals, self._wakeup, *self._listeners):
            if other is not own:
                other.close()
        place = replace(self._place, process=process)
        return Child(self._settings, place, own, self._lifeline, parent)

    def _obey(self, received: int) -> None:
        if received == signal.SIGCHLD:
            self._reap()
        elif received == RELOADED:  # A replacement must not bring back a key that was taken away.
            with contextlib.suppress(UsageError):
                self._settings = self._reread(self._settings) if self._reread else self._settings
        elif received == signal.SIGHUP and self._reread is not None:
            self._tell_all(signal.SIGHUP)
        else:
            self._stop(signal.SIGINT if self._stopping else received)

    def _stop(self, how: int) -> None:
        self._stopping, self._due = True, {}
        for listener in self._listeners:  # The port closes when the processes let go too.
            listener.close()
        self._tell_all(how)

    def _tell_all(self, number: int) -> None:
        for pid in self._children:
            os.kill(pid, number)

    def _reap(self) -> None:
        while self._children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            process, status = (
                self._children.pop(ended[0], None),
                os.waitstatus_to_exitcode(ended[1]),
            )
            if process is None or self._stopping:  # As a container's first process it has orphans.
                continue
            if status == REFUSED and process not in self._replaced:
                self._status = status
                self._stop(signal.SIGINT)
                continue
            how = f"signal {-status}" if status < 0 else f"status {status}"
            log.error("process %d ended with %s, and is replaced", process, how)
            self._replaced.add(process)
            self._due[process] = self._started[process] + RESTART_SECONDS


def _private_folder() -> Path:
    try:
        return Path(tempfile.mkdtemp(prefix="pdrouter-"))
    except OSError as error:
        message = f"--processes needs a folder that it can write in: {error}. Set TMPDIR."
        raise UsageError(message) from None
