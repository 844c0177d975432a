from types import SimpleNamespace

import pytest
import torch

from kvtransfer import IncompatibleKv, KvDtype
from kvtransfer.plan import routes_between
from kvtransfer.vllm import support
from kvtransfer.vllm.groups import read_groups
from kvtransfer.vllm.options import read_options


def engine(pipeline=1, decode=1, prefill=1):
    return SimpleNamespace(
        parallel_config=SimpleNamespace(
            pipeline_parallel_size=pipeline,
            decode_context_parallel_size=decode,
            prefill_context_parallel_size=prefill,
        ),
    )


def spec(kind="FullAttentionSpec", **changes):
    fields = dict.fromkeys(("num_head_slots", "state_content_bytes")) | {"tokens_per_state": 1}
    fields |= {"head_size": 4, "head_size_v": 4, "num_kv_heads": 1, "block_size": 8}
    return type(kind, (), fields | changes)()


def group(kind="FullAttentionSpec", names=("layer",), **changes):
    return SimpleNamespace(kv_cache_spec=spec(kind, **changes), layer_names=names)


def managed(manager, *names):
    """As from vLLM 0.35."""
    specs = dict.fromkeys(names, spec("AttentionSpec"))
    return SimpleNamespace(manager_cls=type(manager, (), {}), kv_cache_specs=specs)


def test_a_plain_model_is_accepted():
    support.check_engine(engine())
    assert support.page_of("AiterFlashAttentionBackend", None) is support.Page.PACKED
    assert support.page_of("CPUAttentionBackend", "vec") is support.Page.TRANSPOSED_KEYS


TRITON = type("TritonAttentionBackend", (), {})


def module(number, window=None, backend=TRITON, **more):
    scales = {"_k_scale": torch.tensor(number + 1.0), "_v_scale": torch.tensor([0.5])}
    fields = {"kv_cache_dtype": "fp8", "sliding_window": window, **scales, **more}
    return SimpleNamespace(get_attn_backend=lambda: backend, **fields)


def groups_of(names, modules, cut):
    config = SimpleNamespace(
        compilation_config=SimpleNamespace(
            static_forward_context=dict(zip(names, modules, strict=True))
        ),
        model_config=SimpleNamespace(
            served_model_name="m",
            get_total_num_hidden_layers=lambda: 4,
            get_total_num_kv_heads=lambda: 2,
        ),
        speculative_config=SimpleNamespace(method="eagle3"),
        parallel_config=SimpleNamespace(tensor_parallel_size=4),
    )
    tensors = {
        name: torch.zeros(1, dtype=torch.uint8 if it.kv_cache_dtype == "fp8" else torch.bfloat16)
        for name, it in zip(names, modules, strict=True)
    }
    cache = SimpleNamespace(kv_cache_groups=cut)
    return read_groups(config, cache, tensors, 3, torch.float8_e4m3fnuz)


def test_servers_that_leave_different_layers_out_of_fp8_do_not_pair():
    names = [f"model.layers.{number}" for number in range(4)]

    def formats(skipped):
        modules = [module(n, kv_cache_dtype="auto" if n == skipped else "fp8") for n in range(4)]
        return [it.format for it in groups_of(names, modules, [group(names=names)])]

    assert len(routes_between(formats(1), formats(1), True, "peer")) == 2
    with pytest.raises(IncompatibleKv, match=r"layers \[0, 2, 3\] at the source"):
        routes_between(formats(1), formats(2), True, "peer")


@pytest.mark.parametrize("draft", ["model.layers.4", "draft_model.model.layers.0"])
def test_layers_are_grouped_by_what_they_are_however_vllm_cuts_them(draft):
    chunked = module(3, backend=type("Chunked", (TRITON,), {}), attention_chunk_size=64)
    modules = [module(0, 128), module(1), module(2, 128), chunked, module(4)]
    names = [*(f"model.layers.{number}" for number in range(4)), draft]
    cut = [
        managed("FullAttentionManager", draft, names[1]),
        managed("SlidingWindowManager", names[2]),
        group("SlidingWindowSpec", [names[0]]),
        managed("ChunkedLocalAttentionManager", names[3]),
    ]
    groups = groups_of(names, modules, cut)
    groups.sort(key=lambda each: each.format.draft)
    assert [
        (it.format.model, it.format.window, it.format.scales, [each.table for each in it.layers])
        for it in groups
    ] == [
        ("m", 127, (1, 0.5, 3, 0.5), [2, 1]),
        ("m", None, (2, 0.5), [0]),
        ("m", 63, (4, 0.5), [3]),
        ("m/eagle3", None, (5, 0.5), [0]),
    ]
    assert [(it.format.layer_ids, it.chunk) for it in groups] == [
        ((0, 2), None),
        ((1,), None),
        ((3,), 64),
        ((), None),
    ]
    assert {(it.format.heads, it.format.dtype) for it in groups} == {
        (range(1, 2), KvDtype.FP8_E4M3FNUZ)
    }


@pytest.mark.parametrize(
    ("check", "arguments", "name"),
    [
        (support.check_engine, [engine(pipeline=2)], "pipeline"),
        (support.check_engine, [engine(decode=2)], "decode context"),
        (support.check_engine, [engine(prefill=2)], "prefill context"),
        (support.read_group, [group("MambaSpec")], "MambaSpec"),
        (support.read_group, [managed("MambaManager", "layer")], "MambaManager"),
        (support.read_group, [group(head_size_v=32)], "differ in size"),
        (support.read_group, [group(num_head_slots=2)], "shuffle"),
        (support.read_group, [group(tokens_per_state=4)], "compressed"),
        (support.page_of, ["FlashMLASparseBackend", None], "FlashMLASparseBackend"),
        (support.page_of, ["RocmAttentionBackend", None], "RocmAttentionBackend"),
        (support.page_of, ["CPUAttentionBackend", "amx"], "amx"),
        (support.dtype_of, ["FlashInferBackend", "nvfp4", "torch.uint8", None], "nvfp4"),
        (support.dtype_of, ["TritonAttentionBackend", "fp8_e5m2", "torch.uint8", None], "e5m2"),
        (support.dtype_of, ["FlashAttentionBackend", "auto", "torch.uint8", None], "auto"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(check, arguments, name):
    with pytest.raises(IncompatibleKv, match=name):
        check(*arguments)


@pytest.mark.parametrize(
    ("setting", "tensor", "device_fp8", "want"),
    [
        ("auto", "bfloat16", "float8_e4m3fn", KvDtype.BFLOAT16),
        ("fp8", "uint8", "float8_e4m3fn", KvDtype.FP8_E4M3FN),
        ("fp8_e4m3", "uint8", "float8_e4m3fnuz", KvDtype.FP8_E4M3FNUZ),
        ("fp8_e5m2", "uint8", "float8_e4m3fn", KvDtype.FP8_E5M2),
    ],
)
def test_the_device_decides_what_fp8_means(setting, tensor, device_fp8, want):
    found = support.dtype_of("FlashInferBackend", setting, f"torch.{tensor}", f"torch.{device_fp8}")
    assert found is want


@pytest.mark.parametrize(
    "wrong",
    [{"backends": ["UCX"]}, {"wire_dtype": "fp8"}, {"wire_scale": 0}, {"kv_lease_duration": -1}],
    ids=str,
)
def test_a_wrong_option_is_named(wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))}`.* The options are"):
        read_options(wrong)


def test_the_wire_pool_holds_the_longest_prompt():
    assert read_options({}).pool_tokens(100_001, 100) == 100_100
    with pytest.raises(ValueError, match="--max-model-len"):
        read_options({"wire_pool_tokens": 99}).pool_tokens(100, 16)
