"""A key or a certificate that was asked for is enforced, or `serve` does not start."""

import shlex

import httpx
import pytest
import trustme

from pdrouter.cli.fleet_flags import settings_from
from pdrouter.cli.main import build_parser
from pdrouter.config.workers import check
from pdrouter.errors import UsageError
from tests.support.processes import Server

EXPOSED = "--host 0.0.0.0 --worker a:1"
FLEETS = {
    "discovered.yaml": "kubernetes: {selector: a=b}",
    "keyed.yaml": "api_keys: [old]\npools: [{name: a, api_key: own}]",
    "no-keys.yaml": "api_keys: []\npools: [{name: a}]",
    "mutual.yaml": "tls: {cert_file: server.pem, ca_file: ca.pem}",
    "certified.yaml": "pools: [{name: a, tls: {cert_file: server.pem}}]",
    "lost-ca.yaml": "pools: [{name: a, tls: {ca_file: lost.pem}}]",
    "key-only.yaml": "pools: [{name: a, tls: {key_file: server.pem}}]",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("access"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name in ("server", "new"):
        issued = authority.issue_cert("127.0.0.1")
        issued.private_key_and_cert_chain_pem.write_to_path(folder / f"{name}.pem")
    for name, lines in FLEETS.items():
        (folder / name).write_text(f"version: 1\n{lines}")
    return folder


@pytest.fixture
def settings_of(folder, monkeypatch):
    """Takes a command line, which may begin with variables."""
    monkeypatch.chdir(folder)

    def settings_of(line, command="serve"):
        words = shlex.split(line)
        while not words[0].startswith("-"):
            monkeypatch.setenv(*words.pop(0).split("="))
        return settings_from(build_parser(command).parse_args([command, *words]))

    return settings_of


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{EXPOSED} --worker-api-key k", "--allow-anonymous"),
        (f"{EXPOSED} --worker-api-key k --admin-key root", "--allow-anonymous"),
        ("PDROUTER_WORKER_API_KEY=k --host :: --worker a:1", "--allow-anonymous"),
        ("--host 0.0.0.0 --config certified.yaml", "--allow-anonymous"),
        *(
            (f"--worker a:1 {flag} ''", "not empty")
            for flag in ("--admin-key", "--worker-api-key", "--worker-ca-file", "--tls-cert")
        ),
        *(
            (f"PDROUTER_{name}_KEY= --worker a:1", "not empty")
            for name in ("API", "ADMIN", "WORKER_API")
        ),
        ("--worker a:1 --api-key '$KEY'", "not expanded"),
        ("'PDROUTER_API_KEY=$(KEY)' --worker a:1", "not expanded"),
        ("--config keyed.yaml --config discovered.yaml", "only once"),
        ("--config no-keys.yaml", "lists no key"),
        ("--worker http://a:1 --worker-ca-file ca.pem", "plain HTTP"),
        ("--config discovered.yaml --worker-ca-file ca.pem", "lists none"),
        ("PDROUTER_WORKER_API_KEY=k --config discovered.yaml", "lists none"),
        ("--config discovered.yaml --engine sglang", "lists none"),
        ("--config lost-ca.yaml", "lost.pem"),
        ("--config key-only.yaml", "needs its certificate"),
        ("API_KEY_VALIDATION_URLS=http://a --worker-urls a:1", "asks no server"),
    ],
)
def test_what_would_not_be_enforced_is_refused(settings_of, line, cause):
    with pytest.raises(UsageError, match=cause):
        settings_of(line)


@pytest.mark.parametrize(
    ("flags", "command"),
    [
        ("--api-key client", "serve"),
        ("--allow-anonymous", "serve"),
        ("--config mutual.yaml", "serve"),
        ("--host localhost", "serve"),
        ("", "doctor"),
    ],
)
def test_a_worker_key_is_held_where_it_is_not_lent_unasked(settings_of, flags, command):
    assert settings_of(f"{EXPOSED} --worker-api-key k {flags}", command).pools[0].api_key == "k"


def test_a_worker_with_no_scheme_is_called_as_its_pool_says(settings_of):
    servers = check(settings_of("--worker a:1 b --worker-ca-file ca.pem"))
    assert [server.url for server in servers] == ["https://a:1", "https://b:443"]
    assert all(server.tls.cert_store_stats()["x509_ca"] == 1 for server in servers)


def test_the_clients_key_is_the_workers_only_if_they_have_no_other(settings_of):
    line = "--config keyed.yaml --worker-urls a:1 --api-key client"
    assert [pool.api_key for pool in settings_of(line).pools] == ["own", "client"]


def test_keys_that_replace_the_files_say_so(settings_of, caplog):
    assert settings_of("PDROUTER_API_KEY=new --config no-keys.yaml").api_keys == ["new"]
    assert not caplog.text
    assert settings_of("--config keyed.yaml").api_keys == ["new"]
    assert "replaces the fleet file's" in caplog.text


def test_a_new_certificate_leaves_clients_certificates_required(settings_of):
    tls = settings_of("--config mutual.yaml --worker a:1 --tls-cert new.pem").tls
    assert (tls.cert_file, tls.ca_file) == ("new.pem", "ca.pem")
    tls = settings_of("--config mutual.yaml --worker a:1 --tls-key server.pem").tls
    assert (tls.cert_file, tls.key_file, tls.ca_file) == ("server.pem", "server.pem", "ca.pem")


def test_a_reload_is_judged_by_where_the_gateway_listens(tmp_path):
    path = tmp_path / "fleet.yaml"
    args = build_parser("serve").parse_args(["serve", f"--config={path}"])
    path.write_text("version: 1\nhost: 0.0.0.0\npools: [{name: a}]")
    running = settings_from(args)
    path.write_text("version: 1\nhost: 127.0.0.1\npools: [{name: a, api_key: k}]")
    assert settings_from(args).pools[0].api_key == "k"
    with pytest.raises(UsageError, match=r"reach 0\.0\.0\.0"):
        settings_from(args, running)


def test_a_file_that_is_cut_short_does_not_open_the_gateway(rig, tmp_path):
    path, fleet = (
        tmp_path / "f.yaml",
        f"version: 1\npools: [{{name: a, workers: ['{rig.engine().url}']}}]",
    )
    path.write_text(f"{fleet}\napi_keys: [client]")
    with Server("serve", "--config", path, "--admin-key", "root") as server:
        path.write_text(fleet)
        reply = httpx.post(f"{server.url}/admin/reload", headers={"x-api-key": "root"})
        assert (reply.status_code, "`api_keys`" in reply.text) == (400, True)
        assert httpx.get(f"{server.url}/v1/models").status_code == 401
