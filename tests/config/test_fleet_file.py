import cProfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdrouter.config.fleet_file import load
from pdrouter.config.kv_events import KvEvents
from pdrouter.config.settings import PoolSettings, Settings
from pdrouter.config.workers import check, normal_url
from pdrouter.errors import UsageError

POOL_KEY = "pools: [{name: a, api_key: '%s'}]"
# Format version 1, as users have stored it. It must load in every later release.
FLEET = """\
version: 1
placement: split
api_keys:
  - ${KEY}
limits:
  queue_length: 10
  connect_seconds: 1.5
pools:
  - name: h200
    role: prefill
    kv:
      dtype: fp8_e4m3fn
      scales: 1.10
    workers:
      - http://10.0.0.1:8100
      - url: http://10.0.0.2:8100
        name: no
  - name: mi350x
    role: decode
    workers:
      - http://10.0.1.1:8200
"""


def read(folder, content):
    path = folder / "fleet.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load(path, {"KEY": "sk-secret\n"})


def test_a_fleet_file_is_read(tmp_path):
    settings = read(tmp_path, FLEET)
    assert (settings.placement, settings.api_keys) == ("split", ["sk-secret"])
    assert (settings.limits.queue_length, settings.limits.connect_seconds) == (10, 1.5)
    assert settings.pools[0].kv.scales == "1.10"
    assert [(server.name, server.role, server.url) for server in check(settings)] == [
        ("h200-0", "prefill", "http://10.0.0.1:8100"),
        ("no", "prefill", "http://10.0.0.2:8100"),
        ("mi350x-0", "decode", "http://10.0.1.1:8200"),
    ]


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param("\ufeff" + FLEET, id="bom"),
        pytest.param(FLEET.replace("\n", "\r\n"), id="crlf"),
        pytest.param(FLEET.replace("\n", "\r"), id="cr"),
        pytest.param(f"```yaml\n{FLEET}```", id="markdown-fence"),
        pytest.param(FLEET.encode("utf-16"), id="utf-16"),
        pytest.param("\n# Ours\n---\n" + FLEET.replace("\n", " \t\n\t\n"), id="blank-rows"),
        pytest.param(FLEET.replace("  ", "\u00a0\u00a0"), id="pasted-from-a-page"),
        pytest.param(FLEET.replace("pools", "Pools").replace("prefill", "PREFILL"), id="case"),
        pytest.param(FLEET.replace("queue_length: 10", 'Queue-Length: "10"'), id="dashes-quotes"),
        pytest.param(FLEET.replace("    role: decode", "    <<: {role: decode}"), id="merge-key"),
        pytest.param(FLEET + "      -\n    options:\n", id="empty-entries"),
        pytest.param(FLEET.replace(":\n      - http://10.0.1", ": http://10.0.1"), id="one-worker"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, FLEET)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1\n", "", "with `version: 1`"),
        ("version: 1", "version: 2\nnew_key: 1", "reads `version: 1`, not '2'"),
        ("placement", "placment", "line 2, `placment`: unknown key. Did you mean `placement`"),
        ("role: decode", "role: decoder", "line 19, `pools[1].role`: 'decoder' is not one of"),
        ("h: 10", "h: -1", "line 6, `limits.queue_length`: must be at least 0"),
        ("h: 10", "h: 1,000", "line 6, `limits.queue_length`: '1,000' is not a whole number"),
        ("1.5", ".nan", "line 7, `limits.connect_seconds`"),
        ("${KEY}", "${NONE}", "line 4, `api_keys[0]`: the environment variable NONE is not set"),
        ("${KEY}", "sk-secret two", "line 4, `api_keys[0]`: a key must be"),
        ("${KEY}", '"sk-secret', "not valid YAML"),
        ("  queue", "\tqueue", "line 6: not valid YAML"),
        ("split", "split\nplacement: auto", "line 3, `placement`: this key is given twice"),
        ("split", "split\npolicy: best", "line 3, `policy`: unknown policy 'best'"),
        ("http://10.0.1.1", "http://me:sk-secret@host", "line 21, `pools[1].workers[0]`"),
        ("10.0.1.1:8200", "10.0.0.1:8100/", "already in pool 'h200'"),
        ("name: mi350x", "name: h200", "line 18, `pools[1].name`: two pools"),
        ("name: mi350x", "engine: vllm", "line 18, `pools[1]`: `name` is missing"),
        ("role: decode", "engine: tgi", "line 19, `pools[1].engine`: unknown engine 'tgi'"),
        ("role: decode", "options: {port: 1}", "line 19, `pools[1].options.port`"),
        ("role: decode", "connector: nixl-push", "needs `options` with engine_id"),
        ("split", "split\ntls: {cert_file: /missing.pem}", "line 3, `tls`: cannot load"),
        ("split", "split\nadmin_key: ${KEY}", "must differ"),
        ("limits:", "limits: &a\n  <<: *a", "line 6: an alias must come after"),
        ("placement:", '"\\e[2Jplacement":', r"line 2, `\x1b[2jplacement`: unknown key"),
        ("http://10.0.1.1:8200", "a:1\n      - {url: 'a:1', role: both}", "different roles"),
    ],
)
def test_a_bad_file_is_refused_by_line_and_key(tmp_path, old, new, message):
    with pytest.raises(UsageError) as refusal:
        read(tmp_path, FLEET.replace(old, new))
    assert message in str(refusal.value)
    assert "sk-secret" not in str(refusal.value)


@given(
    st.integers(0, len(FLEET)), st.integers(0, 12), st.text(":-[]{}&*!|>'\"\n\t\0 a1e.", max_size=4)
)
def test_no_damage_gives_a_traceback(tmp_path_factory, at, cut, noise):
    try:
        settings = read(tmp_path_factory.getbasetemp(), FLEET[:at] + noise + FLEET[at + cut :])
    except UsageError as refusal:
        message = str(refusal)
        assert "fleet.yaml" in message
    else:
        assert settings.version == 1


@pytest.mark.parametrize(
    ("written", "url"),
    [
        ("http://Host:8000/", "http://host:8000"),
        (" host:8000/v1/ ", "http://host:8000"),
        ("HTTPS://host/engine/", "https://host:443/engine"),
        ("http://[0:0::1]:8101", "http://[::1]:8101"),
    ],
)
def test_a_server_has_one_spelling(written, url):
    assert normal_url(written) == url


@pytest.mark.parametrize("written", ["", "ftp://a", "a:99999", "a b", "a:1?x", "::1:80", "a/b c"])
def test_what_is_no_url_is_refused(written):
    with pytest.raises(ValueError, match="not a worker's URL"):
        normal_url(written)


@pytest.mark.parametrize(("word", "want"), [("true", True), ("Yes", True), ("OFF", False)])
def test_a_switch_reads_as_people_write_it(tmp_path, word, want):
    text = f"{FLEET}targets: {{ttft_seconds: 2, refuse_late: {word}}}"
    assert read(tmp_path, text).targets.refuse_late is want


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ("targets: {ttft_seconds: 2, refuse_late: maybe}", "'maybe' is not true or false"),
        ("targets: {refuse_late: true}", "needs a TTFT or TPOT target"),
        ("targets: {ttft_seconds_per_1k_tokens: 1}", "needs a TTFT target to add to"),
        ("policy: fastest", "unknown policy 'fastest'. Choose from: least-time"),
        ("      - http://10.0.1.1:8201\n    kv_events: {port: 5557}", "share a KV events port"),
    ],
)
def test_routing_settings_that_cannot_work_are_refused(tmp_path, added, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, FLEET + added)


@pytest.mark.parametrize(
    ("lines", "key"),
    [
        ("api_keys:", "api_keys"),
        ("api_keys:\n  -", "api_keys[0]"),
        ("api_keys: [one, ~]", "api_keys[1]"),
        ("api_keys: null", "api_keys"),
        ("api_keys: []", "api_keys"),
        ("admin_key:", "admin_key"),
        ("admin_key: #secret", "admin_key"),
        ("admin_key: !secret", "admin_key"),
        ("tls:", "tls"),
        ("tls:\n  ca_file:", "tls.ca_file"),
        ("tls: {ca_file: ''}", "tls.ca_file"),
        ("pair_probe:", "pair_probe"),
        ("placement: null", "placement"),
        ("kubernetes: {selector: ' '}", "kubernetes.selector"),
        ("targets:\n  ttft_seconds:", "targets.ttft_seconds"),
        ("pools:\n- name: a\n  role:", "pools[0].role"),
        ("pools:\n- name: a\n  tls:", "pools[0].tls"),
        ("pools:\n- name: a\n  kv: {dtype: }", "pools[0].kv.dtype"),
        ("pools:\n- <<: {api_key: secret}\n  name: a\n  api_key:", "pools[0].api_key"),
    ],
)
def test_a_blank_does_not_stand_for_the_default(tmp_path, lines, key):
    """Each is what a template leaves of an unset variable, or YAML of an unquoted key."""
    with pytest.raises(UsageError) as refusal:
        read(tmp_path, f"version: 1\n{lines}")
    assert f"`{key}`" in str(refusal.value)


def test_null_and_an_empty_section_still_mean_none(tmp_path):
    lines = "admin_key: null\nlimits:\npools:\ncors_origins:\ntls: {ca_file: ~}\nkubernetes:"
    assert read(tmp_path, f"version: 1\n{lines}") == read(tmp_path, "version: 1")


@pytest.mark.parametrize("place", ["api_keys: ['%s']", "admin_key: '%s'", POOL_KEY])
@pytest.mark.parametrize(
    "key", ["$KEY", "sk-$KEY", "${KEY:-}", "${KEY", "$(KEY)", "%KEY%", "{{key}}"]
)
def test_a_variable_that_was_not_expanded_is_no_key(tmp_path, place, key):
    with pytest.raises(UsageError, match=r"line 2.*\$\{NAME\}"):
        read(tmp_path, "version: 1\n" + place % key)


def test_a_key_may_hold_a_dollar(tmp_path):
    assert read(tmp_path, "version: 1\napi_keys: [x$9a$b%]").api_keys == ["x$9a$b%"]


def nested_aliases(first, form, levels=9):
    uses = (form % ", ".join([f"*a{n}"] * 50) for n in range(levels))
    return f"- &a0 {first}\n" + "".join(f"- &a{n + 1} {use}\n" for n, use in enumerate(uses))


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        pytest.param("x:\n" + nested_aliases("y", "[%s]") + "? *a9\n: 1", "each use", id="key"),
        pytest.param("pools:\n" + nested_aliases("{}", "{<<: [%s]}", 4), "each use", id="merges"),
        pytest.param(
            f"host: &a {'x' * 500_000}\ncors_origins: [{'*a,' * 90_000}]", "each use", id="string"
        ),
        pytest.param("x:\n" + "- " * 400_000 + "y", "32 deep", id="deep"),
        pytest.param(
            "x:\n- &a0 1\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(99)),
            "32 deep",
            id="deep-by-alias",
        ),
        pytest.param("host: " + "${KEY}" * 150_000, "variables add", id="variables"),
        pytest.param("? " + "k" * 900_000 + "\n: 1", "unknown key", id="long-key"),
        pytest.param("? [a]\n: 1", "line 2: a key must be", id="list-as-key"),
        pytest.param(
            f"pools: [{{name: a, data_parallel_size: 1024, workers: {list('abcdefghijklmnopq')}}}]",
            "16384 workers",
            id="ranks",
        ),
    ],
)
def test_a_small_file_cannot_stand_for_a_huge_one(tmp_path, lines, cause):
    with pytest.raises(UsageError, match=cause) as refusal:
        read(tmp_path, f"version: 1\n{lines}")
    assert len(str(refusal.value)) < 1000


def test_aliases_share_settings_between_pools(tmp_path):
    lines = "pools:\n- &a {name: a, api_key: k}\n- {<<: *a, name: b}"
    pools = read(tmp_path, f"version: 1\n{lines}").pools
    assert [(pool.name, pool.api_key) for pool in pools] == [("a", "k"), ("b", "k")]


def test_checking_a_fleet_takes_steps_in_proportion_to_its_workers():
    def steps(workers):
        urls = [f"worker-{n}:1" for n in range(workers)]
        with cProfile.Profile() as profile:
            check(Settings(pools=[PoolSettings("a", urls, kv_events=KvEvents())]))
        return sum(entry.callcount for entry in profile.getstats())

    assert steps(2000) < 12 * steps(200)
