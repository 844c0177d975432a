import json
import sys
from random import Random

import pytest

from pdrouter.errors import UsageError
from pdrouter.hardware import files
from tests.hardware.configs import CONFIGS, FP8

LLAMA, KIMI = CONFIGS["llama-3.1-8b"], CONFIGS["kimi-k2"]


@pytest.fixture
def load(tmp_path):
    def from_file(config, name="model"):
        (path := tmp_path / f"{name}.json").write_text(json.dumps(config))
        return files.load_model(str(path))

    return from_file


@pytest.mark.parametrize(
    ("name", "billions", "active", "kv_values", "windowed"),
    [  # As their makers publish them, for the language model alone.
        ("llama-3.2-1b", 1.24, None, 16_384, 0),
        ("qwen2.5-7b", 7.61, None, 28_672, 0),
        ("qwen3-32b", 32.8, None, 131_072, 0),
        ("qwen3-235b-a22b", 235, 22, 96_256, 0),
        ("mistral-7b-v0.1", 7.24, None, 2048, 31),
        ("mixtral-8x7b", 46.7, 12.9, 65_536, 0),
        ("gemma-2-9b", 9.24, None, 86_016, 21),
        ("gemma-3-4b", 3.88, None, 10_240, 29),
        ("kimi-k2", 1026, 32, 35_136, 0),
        ("llama-4-maverick", 400, 17, 24_576, 36),
    ],
)
def test_a_config_gives_the_published_size(load, name, billions, active, kv_values, windowed):
    model = load(CONFIGS[name])
    assert model.parameters_billions == pytest.approx(billions, rel=0.005)
    if active:
        unpicked = model.experts.parameters_billions - model.experts.active_billions
        assert model.parameters_billions - unpicked == pytest.approx(active, rel=0.03)
    assert model.kv_bytes_per_token == 2 * kv_values
    assert model.layers - model.full_layers == windowed


@pytest.mark.parametrize("name", sorted(set(CONFIGS) & set(files.built_in_names(files.MODELS))))
def test_a_built_in_model_is_what_its_config_gives(load, name):
    built_in = files.load_model(name)
    read = load(CONFIGS[name] | (FP8 if built_in.quantization else {}))
    same = "layers hidden_size heads kv_heads head_size context_tokens latent_size vocabulary"
    for field in [*same.split(), "window", "arithmetic"]:
        assert getattr(read, field) == getattr(built_in, field), field
    assert read.parameters_billions == pytest.approx(built_in.parameters_billions, rel=0.002)
    # The files round their counts to a tenth.
    assert read.shared_billions == pytest.approx(built_in.shared_billions, abs=0.05)
    assert read.weight_bytes == pytest.approx(built_in.weight_bytes, rel=0.002)
    assert read.expert_layers == built_in.expert_layers


@pytest.mark.parametrize(("kind", "tokens"), [("yarn", 131_072), ("llama3", 40_960)])
def test_only_yarn_lengthens_the_stated_context(load, kind, tokens):
    scaling = {"rope_type": kind, "factor": 4.0, "original_max_position_embeddings": 32_768}
    assert load(CONFIGS["qwen3-32b"] | {"rope_scaling": scaling}).context_tokens == tokens


def compressed(bits, kind, group=None, inputs=None, **more):
    weights = {"num_bits": bits, "type": kind, "group_size": group}
    scheme = {"weights": weights, "input_activations": inputs and {"num_bits": inputs}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}} | more


QUARK_FP4 = {"weight": {"dtype": "fp4", "group_size": 32}, "input_tensors": {"dtype": "fp4"}}


@pytest.mark.parametrize(
    ("config", "quantization", "gigabytes", "arithmetic", "kv_bytes"),
    [
        (LLAMA, None, 16.06, "bf16", 2),
        (LLAMA, {"quant_method": "fp8"}, 9.08, "fp8", 2),
        (LLAMA, {"quant_method": "awq", "bits": 4, "group_size": 128}, 5.7, "bf16", 2),
        (LLAMA, {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}, 6.03, "fp4", 1),
        (LLAMA, compressed(8, "float", inputs=8, ignore=["lm_head"]), 9.08, "fp8", 2),
        (LLAMA, {"quant_method": "quark", "global_quant_config": QUARK_FP4}, 5.81, "fp4", 2),
        (KIMI, compressed(4, "int", 32, ignore=["re:.*self_attn.*"]), 594, "bf16", 2),
    ],
)
def test_quantization_sets_the_size(load, config, quantization, gigabytes, arithmetic, kv_bytes):
    model = load(config | {"quantization_config": quantization})
    assert model.weight_bytes / 1e9 == pytest.approx(gigabytes, rel=0.005)
    assert (model.arithmetic, model.bytes_per_kv_value) == (arithmetic, kv_bytes)
    assert not model.quantization  # The engine is not to quantize it again.


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mamba_d_state": 16}, "state-space"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "'linear_attention'"),
        ({"linear_attn_config": {"kda_layers": [1]}}, "linear-attention"),
        ({"attn_type_list": [0, 1]}, "linear-attention"),
        ({"is_encoder_decoder": True}, "an encoder"),
        ({"architectures": ["BertModel"]}, "generates text"),
        ({"num_experts": 8}, "num_experts_per_tok"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "'aqlm'"),
    ],
)
def test_what_cannot_be_costed_is_refused(load, change, cause):
    with pytest.raises(UsageError, match=cause):
        load(LLAMA | change)


@pytest.mark.parametrize(
    ("change", "caveat"), [({"model_type": "novel"}, "'novel'"), ({"index_topk": 2048}, "sparse")]
)
def test_what_is_approximated_is_named(load, caplog, change, caveat):
    assert caveat in load(KIMI | change).source
    assert caveat in caplog.text


def test_any_damage_gives_a_model_or_a_usage_error(load):
    rng = Random(0)
    odd = [None, 0, -1, 1.5, 1e308, "", "8", [], [1], {}, {"a": 1}, True, 1 << 24]
    configs = [*CONFIGS.values(), KIMI | {"quantization_config": compressed(4, "int", 32)}]
    refused = 0
    for _ in range(300):
        config = json.loads(json.dumps(rng.choice(configs)))
        section = rng.choice([config, config.get("quantization_config", config)])
        section[rng.choice(list(section))] = rng.choice(odd)
        try:
            assert load(config).kv_bytes_per_token > 0
        except UsageError:
            refused += 1
    assert 100 < refused < 300


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    (path := tmp_path / "Config.JSON").write_text(
        json.dumps(LLAMA, indent=2), encoding, newline="\r\n"
    )
    assert files.load_model(str(path)).layers == 32


@pytest.mark.parametrize(
    ("text", "cause"), [("{\n,", "line 2"), ("[]", "object"), ("[" * 100_000, "deeply")], ids=len
)
def test_a_broken_file_is_explained(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UsageError, match=cause):
        files.load_model(str(tmp_path))


@pytest.mark.parametrize(
    ("folder", "weights", "name", "repository"),
    [
        ("tuned", True, "tuned", "{folder}"),
        ("tuned", False, "tuned", ""),
        ("models--Acme--Big-8B/snapshots/0a1b", False, "big-8b", "Acme/Big-8B"),
    ],
)
def test_engines_are_told_to_load_only_these_weights(tmp_path, folder, weights, name, repository):
    (path := tmp_path / folder).mkdir(parents=True)
    (path / "config.json").write_text(json.dumps(LLAMA | {"_name_or_path": "acme/base"}))
    if weights:
        (path / "model.safetensors").touch()
    for given in (path, path / "config.json"):
        model = files.load_profile(f"h200:{given}:2").model
        assert (model.name, model.repository) == (name, repository.format(folder=path))


def test_a_hub_name_gives_its_repository():
    model = files.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert model.repository == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert model.parameters_billions == pytest.approx(0.1345, rel=0.001)


def test_a_hub_name_without_the_hubs_client_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UsageError, match="pip install huggingface_hub"):
        files.load_model("acme/absent")
