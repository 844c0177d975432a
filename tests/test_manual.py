"""The manual's own commands, fleet files and examples.

Engine launch lines and Helm values are checked by `make test-cluster`.
"""

import asyncio
import re
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from msgspec import structs

from pdrouter.cli import vllm_router
from pdrouter.cli.fleet_flags import settings_from
from pdrouter.cli.main import build_parser
from pdrouter.config import fleet_file
from pdrouter.config.settings import Limits, PoolSettings, Settings
from tests.support.processes import PDROUTER, Server

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
WORKER_URL = re.compile(r"http://(10\.\d+\.\d+\.\d+|127\.0\.0\.1):\d+")


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.S | re.M)
    return [(page.name, text) for page in PAGES for text in pattern.findall(page.read_text())]


def commands(program):
    lines = (line for _, text in blocks("sh") for line in text.replace("\\\n", " ").splitlines())
    found = (re.match(rf"(?:\S*/)?{program} (.*?)&?$", line) for line in lines)
    return sorted({shlex.join(shlex.split(match[1], comments=True)) for match in found if match})


def cases(language, wanted):
    return [pytest.param(text, id=page) for page, text in blocks(language) if wanted in text]


@pytest.fixture(scope="module")
def fleet():
    with (
        Server("worker", "--emulate=instant") as prefill,
        Server("worker", "--emulate=instant") as decode,
        Server(
            "serve", "--prefill", prefill.url, "--decode", decode.url, ready_path="/ready"
        ) as gateway,
    ):
        yield gateway.url, [prefill.url, decode.url]


@pytest.mark.parametrize("line", commands("pdrouter"))
def test_each_command_runs(line, fleet, tmp_path):
    """On emulated workers, and with this machine's addresses in place of the examples'."""
    name, *flags = shlex.split(line)
    build_parser(name).parse_args([name, *flags])
    if name in ("simulate", "bench", "plan", "batch"):
        return  # These run for minutes. Their own tests run them small.
    gateway, (prefill, decode) = fleet
    config = tmp_path / "fleet.yaml"
    config.write_text(f"version: 1\npools: [{{name: all, workers: [{prefill}, {decode}]}}]")
    urls = iter([gateway] if name in ("status", "drain") else [prefill, decode])
    flags = [WORKER_URL.sub(lambda _: next(urls), flag) for flag in flags]
    flags = [str(config) if flag.endswith(".yaml") else flag for flag in flags]
    if "--request" in flags:
        asked = {"x-request-id": flags[flags.index("--request") + 1]}
        httpx.post(f"{gateway}/v1/completions", json={"prompt": "a"}, headers=asked)
    if name == "drain":  # It would take a worker from the other commands. Its own tests run it.
        assert build_parser(name).parse_args([name, *flags]).url.rstrip("/") == gateway
        return
    if name in ("doctor", "status"):
        ended = subprocess.run([*PDROUTER, name, *flags], capture_output=True, text=True)
        assert ended.stdout
        assert ended.returncode in ((0, 1) if "--require-rdma" in flags else (0,)), ended.stderr
        return
    if name == "serve" and {"--connector", "--engine"} & set(flags):
        # These would also call a bootstrap port, which no test server holds.
        assert len(settings_from(build_parser(name).parse_args([name, *flags])).pools) == 2
        return
    with Server(name, *flags, *([] if name == "serve" else ["--emulate=instant"])) as server:
        assert httpx.post(f"{server.url}/v1/completions", json={"prompt": "a"}).is_success


def test_each_make_target_exists():
    text = "\n".join(page.read_text() for page in PAGES)
    named = set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.M))
    assert {"run", "test"} <= named
    assert named <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M))


@pytest.mark.parametrize("text", cases("yaml", "version: 1\n"))
def test_each_example_file_loads(text, tmp_path):
    path = tmp_path / "example.yaml"
    path.write_text(text)
    if "pools:" in text:
        keys = {name: name.lower() for name in re.findall(r"\$\{(\w+)\}", text)}
        assert fleet_file.load(path, keys).pools
    else:
        with Server("worker", "--emulate", path) as worker:
            assert "my-gpu" in worker.log


@pytest.mark.parametrize("text", cases("python", "asyncio.run"))
async def test_each_program_runs(text):
    program = await asyncio.create_subprocess_exec(sys.executable, "-c", text)
    assert await program.wait() == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, _, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in slugs, f"{path}#{anchor}"


def test_the_limits_page_has_the_true_defaults():
    rows = re.findall(r"^\| `(\w+)` \| ([\d.]+) \|", (ROOT / "docs/limits.md").read_text(), re.M)
    assert {key: float(value) for key, value in rows} == structs.asdict(Limits())


def test_every_setting_and_borrowed_flag_is_described():
    page = (ROOT / "docs/configuration.md").read_text()
    keys = (*Settings.__struct_fields__, *PoolSettings.__struct_fields__)
    assert [key for key in keys if f"`{key}`" not in page] == []
    page = (ROOT / "docs/moving-over.md").read_text()
    assert [flag for flag in (*vllm_router.LIMITS, *vllm_router.IGNORED) if flag not in page] == []
