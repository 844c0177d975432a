"""A worker's connection and a relay, with one object as everything around them."""

import httptools

from pdrouter.engines.base import Api
from pdrouter.gateway.protocol.request import describe, read_envelope
from pdrouter.gateway.proxy.attempt import Attempt
from pdrouter.gateway.proxy.meter import Meter
from pdrouter.gateway.proxy.migration.transcript import Transcript
from pdrouter.gateway.proxy.relay import Relay
from pdrouter.http.connection import Call, Connection

HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


def framed(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class Client:
    """A client's transport that has no socket."""

    def __init__(self, sent):
        self.write = sent.append

    def ignore(self, *_):
        pass

    is_closing = get_write_buffer_size = get_extra_info = ignore


class Relayed:
    heard = False
    fingerprint = ""

    def __init__(
        self, api=Api.CHAT, cached_tokens=None, parses_all=False, hides_ids=True, hides_usage=False
    ):
        self.meter = Meter()
        self.cached_tokens = cached_tokens
        self.sent = [HEAD]
        self.ending = None
        self.chunked_transport = Client(self.sent)
        request = describe(api, read_envelope({}, False), {})
        self.transcript = Transcript(request, 1 << 20)
        attempt = Attempt(1, request, None, None, 0, None, asks_for_ids=hides_ids)
        attempt.asks_for_usage = hides_usage
        self.relay = Relay(self, attempt, self, self.transcript)
        if parses_all:
            self.relay._can_skim, self.relay._renew_fast_path = False, lambda: None
        self.on_body = self.relay.feed
        self.protocol = connection = Connection(self)
        connection.transport = self
        self.call = Call(self)
        connection.send(self.call, b"")

    def read(self, *reads):
        for data in reads:
            if self.ending is None:
                self.protocol.data_received(data)
        return self

    def received(self):
        pieces = []
        sink = type("Sink", (), {"on_body": staticmethod(pieces.append)})
        httptools.HttpResponseParser(sink()).feed_data(b"".join(self.sent))
        return b"".join(pieces)

    def result(self):
        transcript, relay = self.transcript, self.relay
        transcript.catch_up()
        answer = transcript.answer
        kept = transcript.obstacle or (answer.texts, answer.ids, answer.text_events)
        counts = relay.events, relay.tokens, relay.has_text, self.meter.usage(0, True)
        return self.received(), self.ending, counts, relay.lacks_only_end_marker, kept

    def write(self, data):
        if data:
            self.sent.append(framed(data))

    def set_protocol(self, protocol):
        self.protocol = protocol

    def on_splice(self, made):
        self.call.splice = made

    def on_stream_complete(self, last):
        self.write(last)
        self.ending = "complete"

    def on_stream_error(self, cause):
        self.ending = repr(cause)

    def on_failure(self, failure, detail):
        self.ending = self.ending or "not HTTP"

    def on_end(self):
        self.ending = self.ending or "ended"

    def book_turn(self, step):
        step()

    def ignore(self, *_):
        pass

    def get_write_buffer_size(self):
        return 1  # So that the connection is not kept.

    on_stream_broken = on_stream_error
    on_head = on_first_output = on_holding = abort = is_closing = ignore
    pause_reading = resume_reading = can_write_eof = is_reading = get_extra_info = ignore
