"""Streams that were cut under real vLLM, replayed. A request that it was never sent fails here.

After a change to what a continuation sends, record again: `make test-vllm ARGS=--record`.
"""

import functools
from types import SimpleNamespace

import pytest

from tests.engines.recording import Cut, Reply, comparable, stand_in
from tests.gateway.proxy.test_every_kind import AT_ONCE
from tests.real_vllm import cuts
from tests.support.rig import pool

recording_of = functools.cache(cuts.load)


@pytest.mark.parametrize("model", cuts.MODELS)
@pytest.mark.parametrize("temperature", [0, cuts.SAMPLED])
def test_each_goes_on_as_it_did(rig, model, temperature):
    recording, expected, unexpected = recording_of(model), [], []

    def answer(method, path, headers, body):
        if method == "GET":
            return Reply(200, "application/json", '{"data": [{"id": "tiny"}]}')
        asked = path, comparable(body)
        if not expected or (expected[0]["path"], expected[0]["request"]) != asked:
            unexpected.append(asked)
            return Reply(400, "application/json", "{}")
        exchange = expected.pop(0)
        return (
            Cut(Reply(*exchange["cut"]), AT_ONCE)
            if "cut" in exchange
            else Reply(*exchange["reply"])
        )

    with stand_in(answer) as url:
        front = rig.gateway(pool("both", SimpleNamespace(url=url, sglang_role=None)))
        for name, kind in cuts.KINDS.items():
            for point in range(cuts.POINTS):
                expected += recording["exchanges"][case := f"{name}:{temperature}:{point}"]
                stream = front.post(cuts.body_of(name, temperature), kind.api).text
                assert (unexpected, expected) == ([], []), case
                cuts.check(model, name, temperature, stream, recording["undisturbed"][name])
        front.assert_idle()
