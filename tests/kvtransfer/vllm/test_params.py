import json
from contextlib import suppress
from types import SimpleNamespace

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtransfer import BadHandle, Handle
from kvtransfer.params import RemoteKv, read_params, write_params
from kvtransfer.vllm.digest import prompt_digest
from pdrouter.engines import vllm, wire
from tests.kvtransfer.vllm.engine import Request

REMOTE = RemoteKv(
    tuple(Handle("e", "10.0.0.1", 5600 + n, f"l{n}", (4, 9), 20) for n in (0, 1)), 30.0
)
PARAMS = json.loads(json.dumps(write_params(REMOTE)))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


def test_remote_kv_survives_json_and_the_gateway():
    required = ("remote_engine_id", "remote_request_id", "remote_host", "remote_port")
    reply = msgspec.json.decode(json.dumps({"kv_transfer_params": PARAMS}), type=wire.Reply)
    assert read_params(vllm.read_params([reply], required)) == REMOTE


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"remote_lease_seconds": None}, "same connector"),
        ({"remote_block_ids": []}, "remote_block_ids"),
        ({"remote_block_ids": [[]]}, "block count"),
        ({"remote_block_ids": [[1], []]}, "block count"),
        ({"remote_port": 0}, "port"),
        ({"remote_other_ranks": [{}]}, "remote_other_ranks"),
    ],
    ids=str,
)
def test_malformed_params_are_a_bad_handle(change, words):
    with pytest.raises(BadHandle, match=words):
        read_params(PARAMS | change)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.sampled_from(sorted(PARAMS)), JSON)
def test_no_value_raises_anything_else(key, value):
    with suppress(BadHandle):
        assert read_params(PARAMS | {key: value}).handles


def test_all_that_shapes_the_kv_is_in_the_digest():
    changes = [
        {},
        {"prompt_token_ids": [1, 3]},
        {"cache_salt": "s"},
        {"lora_request": SimpleNamespace(lora_name="s")},
        {"mm_features": [SimpleNamespace(identifier="s")]},
        {"prompt_embeds": torch.ones(2, 2, dtype=torch.bfloat16)},
        {"prompt_embeds": torch.zeros(2, 2, dtype=torch.bfloat16)},
    ]
    requests = [Request(**{"prompt_token_ids": [1, 2], **change}) for change in changes * 2]
    assert len(set(map(prompt_digest, requests))) == len(changes)
