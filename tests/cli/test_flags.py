import shlex

import pytest

from pdrouter.cli.fleet_flags import settings_from
from pdrouter.cli.main import build_parser, main
from pdrouter.config.settings import Targets
from pdrouter.config.workers import check


def settings_of(line):
    return settings_from(build_parser("serve").parse_args(["serve", *shlex.split(line)]))


def servers_of(line):
    return [(s.name, s.role, s.url, s.dialect.name) for s in check(settings_of(line))]


def test_urls_are_all_that_it_takes():
    line = "--prefill a:1 --prefill http://a:1/ --decode b:2 --decode c:3 --worker d:4"
    assert servers_of(line) == [
        ("prefill-0", "prefill", "http://a:1", "vllm/nixl"),
        ("decode-0", "decode", "http://b:2", "vllm/nixl"),
        ("decode-1", "decode", "http://c:3", "vllm/nixl"),
        ("worker-0", "both", "http://d:4", "vllm/nixl"),
    ]
    assert (settings_of(line).host, settings_of(line).port) == ("127.0.0.1", 8000)


def test_flags_override_the_file_and_the_environment_gives_keys(tmp_path, monkeypatch):
    (tmp_path / "f.yaml").write_text("version: 1\nport: 1\nhost: a\npools: [{name: x}]")
    monkeypatch.setenv("PDROUTER_API_KEY", "client")
    monkeypatch.setenv("PDROUTER_WORKER_API_KEY", "worker")
    settings = settings_of(f"--config {tmp_path / 'f.yaml'} --port 2")
    assert (settings.host, settings.port) == ("a", 2)
    assert (settings.api_keys, settings.pools[0].api_key) == (["client"], "worker")


def test_target_flags_override_the_files_one_by_one(tmp_path):
    (tmp_path / "f.yaml").write_text("version: 1\ntargets: {ttft_seconds: 2, tpot_seconds: 1}")
    flags = "--tpot-seconds 0.05 --ttft-seconds-per-1k-tokens 0.1 --refuse-late"
    settings = settings_of(f"--config {tmp_path / 'f.yaml'} --worker a:1 {flags}")
    assert settings.targets == Targets(2, 0.05, 0.1, refuse_late=True)


def test_vllm_routers_pd_command_line_works_as_it_is(caplog):
    settings = settings_of(
        "--vllm-pd-disaggregation --prefill http://a:1 9000 --prefill http://b:1 none "
        "--decode http://c:2 --policy round_robin --decode-policy power_of_two "
        "--kv-connector mooncake --intra-node-data-parallel-size 2 --api-key k "
        "--queue-size 0 --disable-retries --cache-threshold 0.5 --log-level debug"
    )
    servers = check(settings)
    assert [server.options["bootstrap_port"] for server in servers[:2]] == [9000, 8998]
    assert [spec.name for spec in servers[2].specs()] == ["decode-0/dp0", "decode-0/dp1"]
    assert (settings.limits.queue_length, settings.limits.retries) == (0, 0)
    assert (servers[0].pool.api_key, settings.placement) == ("k", "split")
    assert "--cache-threshold" in caplog.text


@pytest.mark.parametrize(
    "policy",
    ["random", "round_robin", "cache_aware", "kv_aware", "power_of_two", "consistent_hash"],
)
def test_vllm_routers_plain_command_line_works_too(policy):
    servers = servers_of(f"--worker-urls http://a:1 http://b:1 --policy {policy}")
    assert [role for _, role, *_ in servers] == ["both", "both"]


def test_nixl_ignores_a_bootstrap_port_as_vllm_router_does():
    assert len(servers_of("--prefill http://a:1 9000 --decode http://b:1")) == 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        ("serve", "name some workers"),
        ("serve --worker ftp://a", "not a worker's URL"),
        ("serve --prefill a:1 --decode a:1", "role `both`"),
        ("serve --worker a:1 --policy best", "unknown policy"),
        ("serve --worker a:1 --port 70000", "from 1 to 65535"),
        ("serve --worker a:1 --ttft-seconds 0", "--ttft-seconds: '0' is not a number above 0"),
        ("serve --worker a:1 --tpot-seconds nan", "'nan' is not a number"),
        ("serve --worker a:1 --tpot-seconds 80ms", "'80ms' is not a number"),
        ("serve --worker a:1 --refuse-late", "needs --ttft-seconds"),
        ("serve --worker a:1 --api-key ''", "not empty"),
        ("serve --worker a:1 --engine sglang --connector moriio", "no connector"),
        ("serve --worker a:1 --tls-key k.pem", "certificate"),
        ("serve --worker a:1 --max-payload-size -1", "'-1' is not a whole number"),
        ("serve --worker a:1 --service-discovery", "--service-discovery"),
        ("serve --config /missing.yaml", "No such file"),
        ("serve --config '/\x1b]0;title\x07\n'", r"/\x1b]0;title\x07\n: No such file"),
        ("serve --port 1 \x1b[2J", r"unrecognized arguments: \x1b[2J"),
        ("serve --worker a:1 --data-parallel-size 1025", "from 1 to 1024"),
        ("up --prefill 0 --decode 0", "cannot both be 0"),
        ("up --decode many", "'many' is not a"),
    ],
)
def test_a_usage_error_is_one_line_and_status_2(line, cause, capsys, monkeypatch):
    monkeypatch.setattr("pdrouter.logs.configure", lambda *args: None)  # It would unhook pytest's.
    with pytest.raises(SystemExit) as exit_status:
        main(shlex.split(line))
    [message] = capsys.readouterr().err.splitlines()
    assert exit_status.value.code == 2
    assert cause in message
