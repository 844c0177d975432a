"""What can be checked of the deployment files with no container engine and no Helm."""

import configparser
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from pdrouter.cli.main import build_parser
from pdrouter.config import fleet_file
from pdrouter.config.workers import members_of
from pdrouter.errors import UsageError

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
PAGES = {name: (ROOT / "docs" / name).read_text() for name in ("deployment.md", "bare-metal.md")}


def parsed(command):
    words = shlex.split(command)
    return build_parser(words[0]).parse_args(words)


def time_to_stop(settings):
    return settings.limits.drain_delay_seconds + settings.limits.drain_seconds


def test_the_image_gets_every_file_that_the_wheel_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    lines = re.findall(r"^COPY (?!--from)(.*) \S+$", DOCKERFILE, re.M)
    copied = {source for line in lines for source in line.split()}
    assert copied >= {"pyproject.toml", project["project"]["readme"], *packages}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert re.search(r"EXTRAS=(\w+)", DOCKERFILE)[1] in project["project"]["optional-dependencies"]


@pytest.fixture
def compose_fleet(tmp_path):
    """The Compose fleet, with the certificate that its own service makes."""
    maker = SERVICES["certificate"]
    for _ in range(2):
        made = {file: file.read_bytes() for file in tmp_path.iterdir()}
        subprocess.run([*maker["entrypoint"], *maker["command"]], cwd=tmp_path, check=True)
    assert made == {file: file.read_bytes() for file in tmp_path.iterdir()}
    text = (DEPLOY / "compose-fleet.yaml").read_text()
    (file := tmp_path / "fleet.yaml").write_text(text.replace("/link/", f"{tmp_path}/"))
    return fleet_file.load(file)


def test_compose_names_the_same_gateways_and_workers_everywhere(compose_fleet):
    fleet, gateways = compose_fleet, compose_fleet.replicas.addresses
    workers = {name: parsed(SERVICES[name]["command"]) for name in ("prefill", "decode")}
    assert {(entry.url, pool.role) for pool, entry in members_of(fleet)} == {
        (f"http://{name}:{worker.port}", worker.role) for name, worker in workers.items()
    }
    assert all(worker.advertise_host == name for name, worker in workers.items())
    for gateway in map(SERVICES.get, gateways):
        config = parsed(gateway["command"]).config
        listed, drains = f"./compose-fleet.yaml:{config}:ro", "drains:/var/lib/pdrouter"
        assert gateway["volumes"] == [listed, "link:/link:ro", drains]
        assert int(gateway["stop_grace_period"].removesuffix("s")) > time_to_stop(fleet)
    for path in ("nginx.conf", "prometheus/prometheus.yml"):
        assert re.findall(r"([\w-]+):8000", (DEPLOY / path).read_text()) == gateways


def test_compose_mounts_files_that_exist_and_publishes_only_on_loopback():
    for service in SERVICES.values():
        sources = [volume.partition(":")[0] for volume in service.get("volumes", ())]
        assert all((DEPLOY / source).exists() for source in sources if source.startswith("."))
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))


def test_systemd_waits_for_the_gateway_to_drain():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / "systemd/pdrouter.service")
    assert parsed(unit["Service"]["ExecStart"].partition(" ")[2]).config.name == "fleet.yaml"
    keys = dict(re.findall(r"(\w+_KEY)=\$\((openssl)", PAGES["bare-metal.md"]))
    fleet = fleet_file.load(DEPLOY / "systemd/fleet.yaml", keys)
    assert int(unit["Service"]["TimeoutStopSec"]) > time_to_stop(fleet)


def test_the_unit_does_not_start_without_its_keys():
    assert "\nEnvironmentFile=/" in (DEPLOY / "systemd/pdrouter.service").read_text()
    with pytest.raises(UsageError, match="CLIENT_KEY is not set"):
        fleet_file.load(DEPLOY / "systemd/fleet.yaml", {"WORKER_KEY": "k"})


def test_compose_gives_the_worker_key_to_both_ends():
    for name in ("gateway-1", "gateway-2", "prefill", "decode"):
        assert "PDROUTER_WORKER_API_KEY" in SERVICES[name]["environment"]


@pytest.mark.parametrize("page", PAGES)
def test_the_pages_commands_parse_and_their_files_exist(page):
    commands = re.findall(r"^(?:\S+/)?pdrouter (.*)", PAGES[page].replace("\\\n", ""), re.M)
    assert [parsed(command.partition("#")[0]) for command in commands]
    paths = re.findall(r"\b(?:deploy|tests)/[\w./-]*\w", PAGES[page])
    assert paths
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_the_pages_fleet_file_loads(tmp_path):
    (text,) = re.findall(r"```yaml\n(version: 1\n.*?)```", PAGES["deployment.md"], re.S)
    (tmp_path / "fleet.yaml").write_text(text)
    assert fleet_file.load(tmp_path / "fleet.yaml").kubernetes.selector
