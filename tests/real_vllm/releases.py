"""The Python of each later vLLM release, beside the kernels of the CPU build."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tests.real_vllm.servers import VLLM_PYTHON

BUILT = "0.32.0"
LATER = ("0.33.0", "0.34.0", "0.35.0", "0.36.0")
FOLDER = VLLM_PYTHON.parents[2] / ".venv-vllm-releases"


def install(release):
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        download = "download", "--quiet", "--no-deps", "--only-binary", ":all:", "--dest", scratch
        subprocess.run([sys.executable, "-m", "pip", *download, f"vllm=={release}"], check=True)
        tree = Path(scratch, release)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(tree, [n for n in wheel.namelist() if n.endswith((".py", "METADATA"))])
        for kernels in VLLM_PYTHON.parents[1].glob("lib/*/site-packages/vllm/_C*.so"):
            (tree / "vllm" / kernels.name).symlink_to(kernels)
        tree.rename(FOLDER / release)


if __name__ == "__main__":
    for each in LATER:
        if not (FOLDER / each).exists():
            install(each)
