"""What the engines are told, for each kind of model and pair."""

import json

import pytest
import yaml

from pdrouter.config import fleet_file
from pdrouter.planner.fleet_text import fleet_text
from pdrouter.planner.gateways import gateways_for
from pdrouter.planner.helm_values import helm_values
from pdrouter.planner.parsers import VLLM_FAMILIES, Parsers
from pdrouter.planner.schema import Gateways
from pdrouter.planner.serving import Engine
from pdrouter.routing.types import Mode
from pdrouter.simulate.fleet import build_fleet
from tests.planner.support import CONFIG, FAMILIES, INPUTS, arranged, commands, flags_of, served
from tests.support.monitoring_files import ROOT

DENSE, MLA = "llama-3.1-70b", "deepseek-r1"


@pytest.fixture
def folder(tmp_path):
    def write(weights=False, **changes):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
        if weights:
            (tmp_path / "model.safetensors").touch()
        return str(tmp_path)

    return write


@pytest.mark.parametrize(
    ("model", "first", "second", "backends", "block"),
    [
        (DENSE, "h200", "h200", [None, None], "64"),
        (DENSE, "h100", "h200", ["FLASH_ATTN"] * 2, "64"),
        (DENSE, "h200", "b200", ["TRITON_ATTN"] * 2, "64"),
        (DENSE, "b200", "mi355x", ["TRITON_ATTN"] * 2, "64"),
        (DENSE, "h200", "mi350x", ["FLASH_ATTN", "ROCM_AITER_FA"], "32"),
        (DENSE, "mi300x", "mi325x", ["ROCM_AITER_FA"] * 2, "64"),
        (MLA, "h200", "mi350x", ["TRITON_MLA"] * 2, "64"),
        (MLA, "h200", "b200", ["TRITON_MLA"] * 2, "64"),
        (MLA, "mi350x", "mi355x", ["ROCM_AITER_MLA"] * 2, "64"),
    ],
)
def test_both_sides_get_attention_that_passes_the_handshake(model, first, second, backends, block):
    layout = f"{first} prefill TP8 + {second} decode TP8"
    lines = list(commands(served(model, layout)))
    assert [flags_of(words).get("--attention-backend") for _, words in lines] == backends
    assert {flags_of(words)["--block-size"] for _, words in lines} == {block}
    on_amd = [name.startswith("mi") for name in (first, second)]
    assert [env.get("VLLM_ROCM_USE_AITER") == "1" for env, _ in lines] == on_amd
    whole = served(model, f"{first} both TP8", Mode.WHOLE)
    assert not {"--attention-backend", "--kv-transfer-config"} & set(
        flags_of(next(commands(whole))[1])
    )


def test_a_head_size_that_aiter_lacks_falls_back_to_triton(folder):
    serving = served(folder(head_dim=96), "h200 prefill TP1 + mi350x decode TP1")
    assert set(serving.attention.backends.values()) == {"TRITON_ATTN"}


@pytest.mark.parametrize(
    ("layout", "can"),
    [
        ("h200 prefill TP2 + h200 decode TP1", True),
        ("h200 prefill TP4 + h200 decode TP1", False),  # Its two KV heads are copied.
        ("h200 prefill TP1 + h200 decode TP4", True),
        ("h200 prefill TP1 + xeon-6972p decode TP1", False),
        ("h200 both TP1 + xeon-6972p both TP1", False),
        ("xeon-6972p prefill TP1 + xeon-6972p decode TP1", True),
    ],
)
def test_no_plan_splits_over_a_pair_that_vllm_cannot_serve(folder, layout, can):
    assert arranged(folder(), layout).can_hand_over is can


@pytest.mark.parametrize(("decode", "can"), [("mi300x", True), ("xeon-6972p", False)])
def test_our_connector_pairs_gpus_that_nixl_cannot(decode, can):
    model, layout = "llama-3.1-70b", f"h200 prefill TP1 + {decode} decode TP1"
    assert not arranged(model, layout).can_hand_over
    assert arranged(model, layout, converts=True).can_hand_over is can


def test_the_checkpoint_is_a_folder_only_if_it_holds_weights(folder):
    def words(model, **more):
        return next(commands(served(model, "h200 both TP1", Mode.WHOLE, **more)))[1]

    assert words(f"{folder()}/config.json")[2] == "YOUR_MODEL"
    assert words(folder(), checkpoint="me/mine")[2] == "me/mine"
    path = folder(weights=True)
    assert words(path)[2] == path
    assert flags_of(words(path))["--kv-cache-dtype"] == "auto"
    for changes in ({}, {"quantization_config": {"quant_method": "fp8"}}):
        assert "--quantization" not in flags_of(words(folder(**changes)))  # It says how itself.
    assert flags_of(words(DENSE))["--quantization"] == "fp8"


@pytest.mark.parametrize(("name", "parsers"), FAMILIES.items())
def test_a_family_gets_its_parsers(name, parsers):
    assert Parsers().for_vllm(name) == parsers


def test_the_chart_knows_the_same_families():
    in_chart = ROOT / "deploy/helm/pdrouter/files" / VLLM_FAMILIES.name
    assert in_chart.read_text() == VLLM_FAMILIES.read_text()


@pytest.mark.parametrize(
    ("engine", "more", "tools", "reasoning"),
    [
        (Engine.VLLM, {}, "openai", "openai_gptoss"),
        (Engine.VLLM, {"checkpoint": "/models/tuned"}, "openai", "openai_gptoss"),
        (Engine.VLLM, {"parsers": Parsers("none", "mine")}, None, "mine"),
        (Engine.SGLANG, {}, "auto", "auto"),
        (Engine.SGLANG, {"parsers": Parsers("gpt-oss", "none")}, "gpt-oss", None),
    ],
)
def test_the_engine_is_told_its_parsers(engine, more, tools, reasoning):
    serving = served("gpt-oss-120b", "h200 both TP1", Mode.WHOLE, engine, **more)
    flags = flags_of(next(commands(serving))[1])
    assert (flags.get("--tool-call-parser"), flags.get("--reasoning-parser")) == (tools, reasoning)
    assert ("--enable-auto-tool-choice" in flags) == (tools == "openai")


def test_a_context_that_kv_memory_cannot_hold_is_shortened(folder):
    serving = served(folder(max_position_embeddings=10**7), "h200 both TP1", Mode.WHOLE)
    limit = int(flags_of(next(commands(serving))[1])["--max-model-len"])
    assert 10**6 < limit < serving.arrangement.groups[0].profile.kv_tokens
    assert served(folder(), "h200 both TP1", Mode.WHOLE).context_tokens is None


@pytest.mark.parametrize(
    ("engine", "wanted"),
    [
        (
            Engine.VLLM,
            {
                "--tensor-parallel-size": "1",
                "--data-parallel-size": "8",
                "--enable-expert-parallel": "",
            },
        ),
        (
            Engine.SGLANG,
            {"--tp-size": "8", "--dp-size": "8", "--ep-size": "8", "--enable-dp-attention": ""},
        ),
    ],
)
def test_spread_experts_reach_the_engine_the_chart_and_the_simulator(engine, wanted, tmp_path):
    serving = served(MLA, "b200 both EP8", Mode.WHOLE, engine)
    assert flags_of(next(commands(serving))[1]).items() >= wanted.items()
    pool = yaml.safe_load(helm_values(serving, INPUTS, Gateways(0.1, 2)))["pools"]["b200"]
    assert pool["resources"]["nvidia.com/gpu"] == 8
    (tmp_path / "fleet.yaml").write_text(fleet_text(serving, INPUTS))
    (machine,) = build_fleet(fleet_file.load(tmp_path / "fleet.yaml")).setup.machines
    assert (machine.profile.expert_parallel, machine.profile.data_parallel) == (True, 8)
    assert machine.profile.engine == engine


def test_gateways_are_counted_as_the_manual_counts_them():
    gateways = gateways_for(73_000 / 500, 5000, 500, 16)
    assert (round(gateways.cores, 1), gateways.replicas, gateways.processes_per_replica) == (
        2.7,
        3,
        3,
    )


@pytest.mark.parametrize("rate", [0.01, 50, 200, 700, 5000, 100_000])
def test_the_load_fits_with_a_replica_lost(rate):
    gateways = gateways_for(rate, 1000, 300, 16)
    each = gateways.processes_per_replica
    assert 1 <= each <= 8
    assert (
        (gateways.replicas - 1) * each >= 2 * gateways.cores > (gateways.replicas - 1) * (each - 1)
    )


@pytest.mark.parametrize(
    ("rate", "workers", "fleets"), [(1900, 4, 1), (2100, 4, 2), (550, 256, 1), (1200, 256, 2)]
)
def test_a_fleet_is_divided_past_half_of_what_its_dispatcher_decides(rate, workers, fleets):
    assert gateways_for(rate, 1000, 300, workers).dispatchers == fleets
