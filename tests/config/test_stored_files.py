"""Files written from the manual and examples of release 0.1.0, and what that release read."""

import json
from pathlib import Path

import msgspec
import pytest

from pdrouter.cli.fleet_flags import settings_from
from pdrouter.cli.main import build_parser
from pdrouter.files.yaml_file import Format, YamlFile
from pdrouter.hardware.files import load_profile
from pdrouter.hardware.profile import StepLoad

STORED = Path(__file__).with_name("stored")
READ = json.loads((STORED / "read-by-0.1.0.json").read_text())


def stored(kind):
    return [str(path.relative_to(STORED)) for path in sorted((STORED / kind).glob("*.yaml"))]


def without_defaults(value):
    if isinstance(value, list):
        return [without_defaults(item) for item in value]
    if not isinstance(value, msgspec.Struct):
        return value
    return {
        field.name: without_defaults(own)
        for field in msgspec.structs.fields(value)
        if (own := getattr(value, field.name))
        != (field.default_factory() if callable(field.default_factory) else field.default)
    }


@pytest.mark.parametrize("name", stored("fleets"))
def test_serve_takes_a_stored_fleet_file_whole(name, monkeypatch):
    monkeypatch.setenv("CLIENT_KEY", "one")
    monkeypatch.setenv("ADMIN_KEY", "two")
    settings = settings_from(
        build_parser("serve").parse_args(["serve", f"--config={STORED / name}"])
    )
    assert without_defaults(settings) == READ[name]


@pytest.mark.parametrize("name", stored("profiles"))
def test_a_stored_profile_gives_the_same_figures(name):
    profile = load_profile(str(STORED / name))
    figures = {key: getattr(profile, key) for key in READ[name]}
    figures["step_seconds"] = profile.step_seconds(StepLoad(2048, 32, 100_000, 2_000_000))
    assert figures == pytest.approx(READ[name])


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_new_version_of_a_format_still_reads_the_older_ones(tmp_path, version):
    (path := tmp_path / "file.yaml").write_text(f"version: {version}")
    content = msgspec.defstruct("Content", [("version", int)])
    assert YamlFile(path, Format(newest_version=3, max_bytes=100)).read(content).version == version
