# cython: language_level=3, auto_pickle=False
"""`forwarder.py` in C, for Linux. It also reads and writes plain TCP sockets itself.

The event loop's work for one read and one write costs more than the rest of a token outside the
kernel. So the loop watches one epoll object, which watches the sockets of all spliced streams.
"""

from libc.errno cimport EAGAIN, errno
from libc.string cimport memchr, memcmp, memcpy

import asyncio
import select

from pdrouter.http import template

cdef extern from "<sys/socket.h>":
    enum: MSG_NOSIGNAL
    ssize_t recv(int, void*, size_t, int)
    ssize_t send(int, const void*, size_t, int)

cdef extern from "<sys/epoll.h>":
    enum: EPOLLIN
    ctypedef union epoll_data_t:
        int fd
    struct epoll_event:
        unsigned events
        epoll_data_t data
    int epoll_wait(int, epoll_event*, int, int)

cdef extern from "<ctype.h>":
    int isxdigit(int)

cdef enum:
    BATCH = 512
    CHUNKS_PER_READ = 64
    MAX_DIGITS = 18
    READ_BYTES = 8192
    SOCKETS_PER_TURN = 1024

BATCH_EVENTS = BATCH
cdef ssize_t MAX_EVENT_BYTES = template.MAX_EVENT_BYTES
cdef dict pollers = {}  # By event loop, while it has a socket to watch.

ctypedef const char* Cursor  # Each `past_` function gives NULL if that thing is not at `at`.

cdef struct Chunk:
    Cursor event, piece, text_end, piece_end


cdef inline Cursor past_bytes(Cursor at, Cursor end, bytes wanted):
    cdef ssize_t size = len(wanted)
    return at + size if at and end - at >= size and not memcmp(at, <Cursor>wanted, size) else NULL


cdef Cursor past_text(Cursor at, Cursor end) noexcept:
    """Up to a quotation mark."""
    cdef Cursor start = at
    cdef int digit
    while at and at < end and <unsigned char>at[0] >= 0x20:
        if at[0] == c'"':
            return at if at > start else NULL
        if at[0] != c'\\':
            at += 1
        elif end - at > 1 and memchr(b'"\\/bfnrt', at[1], 8):
            at += 2
        elif end - at > 5 and at[1] == c'u':
            for digit in range(2, 6):
                if not isxdigit(<unsigned char>at[digit]):
                    return NULL
            at += 6
        else:
            break
    return NULL


cdef Cursor past_numbers(Cursor at, Cursor end, int* commas) noexcept:
    """Just one, unless there is a count of commas to keep."""
    cdef Cursor start
    while at:
        start = at
        while at < end and c'0' <= at[0] <= c'9':
            at += 1
        if not 0 < at - start <= MAX_DIGITS or (start[0] == c'0' and at - start > 1):
            break
        if not (commas and end - at > 1 and at[0] == c','):
            return at
        at += 2 if at[1] == c' ' else 1
        commas[0] += 1
    return NULL


cdef int write_start(char* out, ssize_t size) noexcept:
    """How a chunk of this size, which is under 4096, starts. Returns its length."""
    cdef Cursor digits = b"0123456789abcdef"
    cdef int at, count = 1 + (size >= 0x10) + (size >= 0x100)
    for at in range(count):
        out[at] = digits[size >> 4 * (count - 1 - at) & 15]
    memcpy(out + count, b"\r\n", 2)
    return count + 2


cdef class Forwarder:
    cdef bytes _head, _gap, _tail, _sent_tail
    cdef bint _lists
    cdef public bint between_chunks
    cdef public long events, extra_tokens
    cdef public object pool
    cdef list _log
    cdef object _on_batch, _write, _is_closing, _unsent_bytes, _worker
    cdef int _client_fd, _worker_fd
    cdef Poller _poller

    def __init__(self, client, list log not None, on_batch):
        self._write, self._log, self._on_batch = client.write, log, on_batch
        self._client_fd = plain_socket(client)
        self._is_closing, self._unsent_bytes = client.is_closing, client.get_write_buffer_size
        self._head = self._gap = self._tail = self._sent_tail = b""

    def look_for(self, head, gap, tail, sent_tail, lists):
        self._head, self._gap, self._tail, self._sent_tail = head, gap, tail, sent_tail
        self._lists = lists

    def take_socket(self, worker):
        cdef int fd = plain_socket(worker)
        if fd < 0:
            return
        loop = asyncio.get_running_loop()
        cdef Poller poller
        try:
            poller = pollers.get(loop) or Poller(loop)
            poller.add(fd, self)
        except OSError:  # Out of descriptors or memory. The event loop reads on.
            return
        self._poller, self._worker, self._worker_fd = poller, worker, fd
        worker.pause_reading()

    def return_socket(self):
        if self._poller is not None:
            self._poller.remove(self._worker_fd)
            worker, self._worker, self._poller = self._worker, None, None
            if not worker.is_closing():
                worker.resume_reading()

    def data_received(self, bytes data not None):
        if not self.forward(data, len(data)):
            self.parse(data)

    cdef read(self, unsigned ready):
        """The transport is left to find an end or an error, and to read a backlog."""
        cdef char data[READ_BYTES]
        cdef ssize_t size = recv(self._worker_fd, data, READ_BYTES, 0) if ready == EPOLLIN else 0
        if size < 0 and errno == EAGAIN:
            return
        if size <= 0 or size == READ_BYTES:
            self.return_socket()
        if size > 0 and not self.forward(data, size):
            self.parse(data[:size])

    cdef bint forward(self, Cursor data, ssize_t size) except -1:
        """All of a read's chunks in one write, or none of them."""
        cdef char out[READ_BYTES]
        cdef Chunk chunks[CHUNKS_PER_READ]
        cdef Cursor at = data
        cdef ssize_t kept, added = len(self._sent_tail), filled = 0
        cdef int count = 0, commas = 0
        if not (self.between_chunks and self._head and size):
            return False
        while at != data + size:
            at = self.past_chunk(at, data + size, &chunks[count], &commas)
            if not at or count == CHUNKS_PER_READ - 1:
                return False
            if added:
                kept = chunks[count].text_end - chunks[count].event
                if filled + kept + added + 5 > READ_BYTES:
                    return False
                filled += write_start(out + filled, kept + added - 2)
                memcpy(out + filled, chunks[count].event, kept)
                memcpy(out + filled + kept, <Cursor>self._sent_tail, added)
                filled += kept + added
            count += 1
        if self._is_closing():  # The client has just left, and its descriptor may be another's.
            return True
        if added:
            data, size = out, filled
        cdef ssize_t sent = 0
        if self._client_fd >= 0 and not self._unsent_bytes():
            sent = max(0, send(self._client_fd, data, size, MSG_NOSIGNAL))
        if sent < size:  # The transport pushes back, or finds the error.
            self._write(data[sent:size])
        self.pool.heard = True
        for chunk in chunks[:count]:
            self._log.append(chunk.piece[: chunk.piece_end - chunk.piece])
        self.events += count
        self.extra_tokens += commas
        if self.events % BATCH < count:
            self._on_batch()
        return True

    cdef inline Cursor past_chunk(self, Cursor at, Cursor end, Chunk* chunk, int* commas):
        cdef char start[5]
        cdef Cursor line_end = <Cursor>memchr(at, c'\n', min(end - at, 5))
        if not line_end:
            return NULL
        chunk.event = line_end + 1
        chunk.piece = past_bytes(chunk.event, end, self._head)
        chunk.piece_end = chunk.text_end = past_text(chunk.piece, end)
        if self._gap:
            chunk.piece_end = past_numbers(
                past_bytes(chunk.text_end, end, self._gap), end, commas if self._lists else NULL
            )
        end = past_bytes(chunk.piece_end, end, self._tail)
        if not end or end - 2 - chunk.event >= MAX_EVENT_BYTES:
            return NULL
        cdef int length = write_start(start, end - 2 - chunk.event)
        return end if at + length == chunk.event and not memcmp(at, start, length) else NULL


cdef int plain_socket(transport) except -2:
    sock = transport.get_extra_info("socket")
    return -1 if sock is None or transport.get_extra_info("sslcontext") else sock.fileno()


cdef class Poller:
    cdef object _loop, _epoll
    cdef dict _forwarders
    cdef int _fd

    def __init__(self, loop):
        self._loop, self._forwarders, self._epoll = loop, {}, select.epoll()
        self._fd = self._epoll.fileno()

    cdef add(self, int fd, Forwarder forwarder):
        # Edge-triggered, so that the kernel need not look at each socket again after its read.
        self._epoll.register(fd, select.EPOLLIN | select.EPOLLRDHUP | select.EPOLLET)
        if not self._forwarders:
            self._loop.add_reader(self._fd, self.on_ready)
            pollers[self._loop] = self
        self._forwarders[fd] = forwarder

    cdef remove(self, int fd):
        del self._forwarders[fd]
        self._epoll.unregister(fd)
        if not self._forwarders:
            del pollers[self._loop]
            self._loop.remove_reader(self._fd)
            self._epoll.close()

    def on_ready(self):
        cdef epoll_event ready[SOCKETS_PER_TURN]
        cdef Forwarder forwarder
        cdef int at
        for at in range(epoll_wait(self._fd, ready, SOCKETS_PER_TURN, 0)):
            forwarder = self._forwarders.get(ready[at].data.fd)
            if forwarder is None:  # An earlier stream's read has ended this one.
                continue
            worker = forwarder._worker
            try:
                forwarder.read(ready[at].events)
            except Exception as error:  # As the event loop does when a read's callback raises.
                forwarder.return_socket()
                worker.abort()
                self._loop.call_exception_handler({"message": "a read failed", "exception": error})
