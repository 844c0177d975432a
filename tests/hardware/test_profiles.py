import pytest

from pdrouter.errors import UsageError
from pdrouter.hardware.files import load_profile
from pdrouter.hardware.profile import StepLoad

ROOFLINE = """version: 1
roofline:
  accelerator: {memory_gb: %s, bandwidth_tb_per_s: 1, tflops: 100,
                bandwidth_efficiency: 1, compute_efficiency: 0.5}
  model: {parameters_billions: 1, layers: 10, heads: 10, kv_heads: 5, head_size: 100}
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "mine.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_profile(str(path))

    return load


def test_instant_takes_no_time():
    assert load_profile("INSTANT").step_seconds(StepLoad(8192, 1024, 10**6, 10**9)) == 0


def test_plain_times_add_up(load):
    profile = load("version: 1\nstep_ms: 10\nprefill_token_ms: 0.5\ndecode_token_ms: 2")
    assert profile.step_seconds(StepLoad(100, 3)) == pytest.approx(0.066)
    assert profile.name == "mine"


@pytest.mark.parametrize(
    ("step", "seconds"),
    [
        pytest.param(StepLoad(0, 1, 0, 0), 0.001, id="one-token-reads-the-weights"),
        pytest.param(StepLoad(0, 8, 100_000, 100_000), 0.002, id="long-contexts-add-kv-reads"),
        pytest.param(StepLoad(1000, 0, 1000, 0), 0.04, id="prefill-is-bound-by-arithmetic"),
        pytest.param(StepLoad(1000, 0, 1000, 500_000), 0.0404, id="attention-adds-arithmetic"),
    ],
)
def test_roofline(load, step, seconds):
    assert load(ROOFLINE % 10).step_seconds(step) == pytest.approx(seconds)


def test_kv_fills_the_memory_that_the_weights_leave(load):
    assert load(ROOFLINE % 10).kv_tokens == 800_000


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"\xef\xbb\xbfversion: 1\r\n\r\nstep_ms: 10\r\n", id="bom-crlf-blank"),
        pytest.param("version: 1\nstep_ms: 10".encode("utf-16"), id="utf-16"),
        pytest.param("Version: 1\nSTEP_MS: 10\nBasis: Assumed", id="letter-case"),
        pytest.param("version: 1\nstep_ms: 1e1", id="exponent"),
    ],
)
def test_spellings_read_the_same(load, content):
    assert load(content) == load("version: 1\nstep_ms: 10")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "version: 1"),
        ("- 1", "version: 1"),
        ("step_ms: 1", "version: 1"),
        ("version: 4", "version: 1"),
        ("version: 2\nrequest_ms: 1", "needs `version: 3`"),
        ("version: 1\nstep_ms: -1", "step_ms"),
        ("version: 1\nstep_ms: .nan", "step_ms"),
        ("version: 1\nstep_ms: fast", "step_ms"),
        ("version: 1\nstepms: 1", "stepms"),
        ("version: 1\nname: &a x\nsource: *a", "aliases"),
        ("version: [", "not valid"),
        (b"\xff\x00\x01", "not valid"),
        (ROOFLINE % 1, "no room"),
        pytest.param("[" * 600, "not valid", id="deep"),
        pytest.param("#" * 70_000, "larger", id="large"),
    ],
)
def test_bad_files_are_usage_errors(load, content, cause):
    with pytest.raises(UsageError, match=cause):
        load(content)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(UsageError, match=r"h200.*instant"):
        load_profile("h201")
