"""Builds this checkout's compiled wheel, and unpacks it where the tests can run against it.

python -m bench.harness.compiled FOLDER
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def build(folder: Path) -> Path:
    with tempfile.TemporaryDirectory() as wheels:
        command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", wheels]
        environment = os.environ | {"HATCH_BUILD_HOOKS_ENABLE": "1"}
        subprocess.run(command, cwd=ROOT, env=environment, stdout=sys.stderr, check=True)
        with zipfile.ZipFile(next(Path(wheels).iterdir())) as wheel:
            wheel.extractall(folder)
    for name in ("bench", "deploy", "docs", "pyproject.toml", "tests"):
        (folder / name).symlink_to(ROOT / name)
    return folder


if __name__ == "__main__":
    build(Path(sys.argv[1]))
