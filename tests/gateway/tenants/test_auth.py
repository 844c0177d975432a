"""Keys, TLS and CORS."""

import ssl

import httpx
import pytest
import trustme

from pdrouter.config.settings import Settings, Tls
from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.tenants.browsers import BrowserPolicy
from tests.support.processes import Server
from tests.support.rig import CHAT, chat, pool

KEYS = ("old", "new")


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        (bearer("wrong"), 401),
        (bearer("root"), 401),
        ({"authorization": "Bearer é".encode()}, 401),
        ({"authorization": "Basic one"}, 401),
        (bearer("one"), 200),
        ({"authorization": "bearer two"}, 200),
        ({"x-api-key": "two"}, 200),
    ],
)
def test_clients_need_an_api_key(rig, headers, status):
    prefill, decode, front = rig.pair(api_keys=["one", "two"], admin_key="root")
    assert front.post(headers=headers).status_code == status
    assert front.post({"prompt": "x"}, "/tokenize", headers=headers).status_code == status
    assert front.http.get("/v1/models", headers=headers).status_code == status
    for call in prefill.calls + decode.calls:
        assert call.headers.keys().isdisjoint({"authorization", "x-api-key"})


def test_probes_need_no_key_and_the_fleet_does(rig):
    *_, front = rig.pair(api_keys=["one"], admin_key="root")
    assert {front.http.get(path).status_code for path in ("/health", "/ready", "/metrics")} == {200}
    shown = [front.http.get("/admin/workers", headers=bearer(k)) for k in ("x", "one", "root")]
    assert [response.status_code for response in shown] == [401, 200, 200]


@pytest.mark.parametrize(("admin_key", "status"), [(None, 403), ("root", 401)])
def test_nothing_changes_the_fleet_without_the_admin_key(rig, admin_key, status):
    prefill, _, front = rig.pair(api_keys=["one"], admin_key=admin_key)
    for method, path, body in [
        ("POST", "/admin/workers", {"pool": "decode", "url": f"{prefill.url}/other"}),
        ("PATCH", "/admin/workers/decode-0", {"draining": True}),
        ("DELETE", "/admin/workers/decode-0", None),
        ("POST", "/admin/reload", None),
    ]:
        for headers in ({}, bearer("one")):
            assert (
                front.http.request(method, path, json=body, headers=headers).status_code == status
            )
    assert [w["state"] for w in front.workers(headers=bearer("one")).values()] == ["healthy"] * 2


@pytest.mark.parametrize(
    ("pool_key", "client_key", "status"),
    [
        pytest.param("worker", "anything", 200, id="the-pools-key-is-sent"),
        pytest.param("stale", "worker", 502, id="a-wrong-one-is-the-gateways-fault"),
        pytest.param(None, "worker", 200, id="with-no-keys-the-clients-passes-through"),
        pytest.param(None, "wrong", 401, id="and-the-worker-judges-it"),
    ],
)
def test_keys_toward_workers(rig, pool_key, client_key, status):
    engine = rig.engine()
    engine.api_key = "worker"
    front = rig.gateway(pool("both", engine, api_key=pool_key))
    assert front.post(headers=bearer(client_key)).status_code == status


@pytest.fixture
def files(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    both = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    both.write_to_path(tmp_path / "cert.pem")
    return Tls(cert_file=str(tmp_path / "cert.pem"), ca_file=str(tmp_path / "ca.pem"))


def test_tls_toward_workers_is_verified_both_ways(rig, files):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=files.ca_file)
    context.load_cert_chain(files.cert_file)
    context.verify_mode = ssl.CERT_REQUIRED
    engine = rig.engine(tls=context)
    assert rig.gateway(pool("both", engine, tls=files)).events(chat())[-1] == "[DONE]"
    distrustful = rig.gateway(pool("both", engine))
    assert distrustful.post().status_code == 503
    assert "CERTIFICATE_VERIFY_FAILED" in distrustful.workers()["both-0"]["problem"]


def test_tls_for_clients(rig, files):
    *_, front = rig.pair(tls=Tls(cert_file=files.cert_file))
    trust = ssl.create_default_context(cafile=files.ca_file)
    url = f"https://127.0.0.1:{front.port}{CHAT}"
    assert httpx.post(url, json=chat(stream=True), verify=trust).text.endswith("[DONE]\n\n")
    with pytest.raises(httpx.TransportError):
        front.post()


@pytest.mark.parametrize("origin", ["https://app.example", "https://other.example"])
def test_cors_admits_only_the_named_origins(rig, origin):
    *_, front = rig.pair(cors_origins=["https://app.example/"], api_keys=["one"])
    asks = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    preflight = front.http.options(CHAT, headers={"origin": origin, **asks})
    response = front.post(chat(stream=True), headers={"origin": origin, **bearer("one")})
    allowed = origin if "app" in origin else None
    assert preflight.headers.get("access-control-allow-origin") == allowed
    assert response.headers.get("access-control-allow-origin") == allowed


@pytest.mark.parametrize("path", ["/admin/workers", "/admin/requests", "/admin/status"])
def test_with_only_an_admin_key_the_fleet_is_not_shown_without_it(rig, path):
    *_, front = rig.pair(admin_key="root")
    assert front.http.get(path).status_code == 401
    assert front.http.get(path, headers=bearer("root")).status_code == 200


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"origin": "https://other.example"}, "origin_not_allowed"),
        ({"origin": "null"}, "origin_not_allowed"),
        ({"origin": "http://localhost:1", "host": "localhost:2"}, "origin_not_allowed"),
        ({"host": "other.example:8000"}, "host_not_allowed"),
        ({"host": "localhost.other.example"}, "host_not_allowed"),
        ({"host": "other.example", "origin": "http://other.example"}, "host_not_allowed"),
        ({"origin": "https://app.example"}, None),
        ({"origin": "http://localhost:2", "host": "localhost:2"}, None),
        ({"host": "[::1]:8000"}, None),
        ({"host": "LLM.example.:8000"}, None),
    ],
)
def test_with_no_key_other_sites_pages_are_refused(rig, headers, code):
    options = {"cors_origins": ["https://app.example"], "allowed_hosts": ["llm.example"]}
    *engines, front = rig.pair(**options)
    for response in (
        front.post(headers=headers),
        front.http.get("/admin/workers", headers=headers),
    ):
        assert response.status_code == (403 if code else 200)
        assert response.json().get("error", {}).get("code") == code
    assert any(engine.served for engine in engines) == (code is None)
    keyed = rig.pair(api_keys=["one"])[2]
    assert keyed.post(headers=headers | bearer("one")).status_code == 200


def test_off_loopback_any_name_serves_programs_but_not_a_page_that_took_it():
    browsers, address = BrowserPolicy(Settings()), "192.0.2.1"
    browsers.check({b"host": b"gateway.svc"}, address)
    browsers.check({b"host": b"llm.example", b"origin": b"https://llm.example"}, address)
    with pytest.raises(ApiError, match="origin_not_allowed"):
        browsers.check({b"host": b"other.example", b"origin": b"http://other.example"}, address)


def test_a_reload_applies_keys_and_targets_and_names_what_needs_a_restart(rig, tmp_path):
    fleet = tmp_path / "fleet.yaml"
    start = f"version: 1\nadmin_key: root\npools: [{{name: a, workers: [{rig.engine().url}]}}]\n"
    fleet.write_text(start + "api_keys: [old]")
    with Server("serve", "--config", fleet) as server:
        http = httpx.Client(base_url=server.url, headers=bearer("root"), timeout=60)

        def statuses():
            return [http.post(CHAT, json=chat(), headers=bearer(k)).status_code for k in KEYS]

        assert statuses() == [200, 401]
        fleet.write_text(start + "api_keys: [new]\ntargets: {ttft_seconds: 2}\npolicy: random")
        assert http.post("/admin/reload").json()["needs_restart"] == ["policy"]
        assert statuses() == [401, 200]
        assert http.get("/admin/status").json()["ttft"]["target_ms"] == 2000
        fleet.write_text(start)
        assert http.post("/admin/reload").status_code == 400
        assert statuses() == [401, 200]
