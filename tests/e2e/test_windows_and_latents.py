"""Split equals whole, through the gateway, for a sliding-window and an MLA model."""

import random
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, pairwise

import pytest

from pdrouter.config.settings import PoolSettings
from pdrouter.routing.types import Mode, Role
from tests.pair_probe.support import doctor, fleet_flags
from tests.support.forked import Forked
from tests.support.rig import Front, Rig
from tests.worker.support import COMPLETIONS, Worker, through_proxy, uncached, workers, zeroed
from tests.worker.tiny_models import SUPPORTED, save_model

WINDOW, BLOCK = 128, 16
SIZES = {"max_position_embeddings": 2048, "sliding_window": WINDOW}
GREEDY = {"temperature": 0, "max_tokens": 20, "ignore_eos": True, "logprobs": 2}
TEXT = random.Random(0).choices(range(256), k=1024)


@dataclass
class Fleet:
    prefill: Worker
    decode: Worker
    front: Front
    attention: str
    groups: list[tuple[int | None, int]]  # Each cache group's window, and its bytes for a token.

    def split(self, body):
        """The choices, the tokens that the decode worker received, and their bytes."""
        before = self._counts()
        reply = self.front.post(body, COMPLETIONS).raise_for_status()
        assert reply.headers["x-pdrouter-placement"] == "split"
        computed, *moved = (now - then for now, then in zip(self._counts(), before, strict=True))
        assert computed == 1
        return reply.json()["choices"], *moved

    def _counts(self):
        tokens = map(self.decode.prompt_tokens, ("local_compute", "external_kv_transfer"))
        return *tokens, self.decode.metric("vllm:nixl_bytes_transferred_sum")

    def sizes(self, tokens):
        """The bytes of each group in a handoff."""
        return [
            (-(-tokens // BLOCK) - (tokens - (window or tokens)) // BLOCK) * BLOCK * token_bytes
            for window, token_bytes in self.groups
        ]


MODELS = {
    "gpt_oss": ("1 window 128 + 1 full", [(WINDOW, 2 * 2 * 16), (None, 2 * 2 * 16)]),
    "deepseek_v3": ("2 full latent", [(None, 2 * (24 + 8))]),
}


@pytest.fixture(scope="module", params=MODELS)
def fleet(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    save_model(folder, request.param, SUPPORTED[request.param] | SIZES)
    flags = "--model", folder, "--device=cpu", "--threads=1", "--transport=tcp"
    with workers(flags, flags, popen=Forked) as (prefill, decode), closing(Rig()) as rig:
        pools = (
            PoolSettings(role, [worker.url], role)
            for role, worker in ((Role.PREFILL, prefill), (Role.DECODE, decode))
        )
        front = rig.gateway(*pools, placement=Mode.SPLIT)
        yield Fleet(prefill, decode, front, *MODELS[request.param])
        prefill.wait_idle()
        decode.wait_idle()


@pytest.mark.parametrize("tokens", [3 * WINDOW, 3 * WINDOW + 1, 3 * WINDOW + 15, 8 * WINDOW])
def test_split_equals_whole_and_only_the_window_is_sent(fleet, tokens):
    body = GREEDY | {"prompt": TEXT[:tokens]}
    whole = fleet.decode.answer(uncached(body))["choices"]
    assert fleet.split(uncached(body)) == (whole, tokens - 1, sum(fleet.sizes(tokens)))


def test_the_answer_differs_if_any_group_is_spoiled(fleet):
    body = GREEDY | {"prompt": TEXT[: 3 * WINDOW]}
    whole, sizes = fleet.decode.answer(uncached(body))["choices"], fleet.sizes(3 * WINDOW)

    def answer(start, end):
        def tamper(blocks):
            assert len(blocks) == sum(sizes)
            return blocks[:start] + zeroed(blocks[start:end]) + blocks[end:]

        with through_proxy(fleet.prefill.prefill(uncached(body)), tamper, hidden=True) as proxied:
            return fleet.decode.answer(proxied)["choices"]

    assert answer(0, 0) == whole
    for start, end in pairwise(accumulate(sizes, initial=0)):
        assert answer(start, end)[0]["text"] != whole[0]["text"]


def test_a_received_prefix_is_reused_rightly(fleet):
    """The decode worker lacks the window layers' KV of the first prompt's start."""
    salt = uncached({})
    fleet.split(GREEDY | salt | {"prompt": TEXT[: 4 * WINDOW]})
    for tokens in 6 * WINDOW + 1, 2 * WINDOW + 1:
        # All but its last token is cached on the prefill worker, so both sides compute alike.
        body = GREEDY | salt | {"prompt": TEXT[:tokens]}
        choices, received, _ = fleet.split(body)
        assert choices == fleet.prefill.answer(body)["choices"]
        assert tokens < 4 * WINDOW or received == 2 * WINDOW


def test_doctor_passes_the_pair_and_names_its_layers(fleet):
    done = doctor(*fleet_flags([fleet.prefill], [fleet.decode]))
    assert done.returncode == 0, done.stdout
    assert done.stdout.count(f"layers {fleet.attention}") == 2
