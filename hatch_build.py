"""Builds the compiled wheel: `HATCH_BUILD_HOOKS_ENABLE=1 pip install .`, on Linux with `cc`."""

import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MODULE = "pdrouter/http/forwarder"


class Compile(BuildHookInterface):
    def initialize(self, version, build_data):
        self._scratch = tempfile.TemporaryDirectory()
        source, built = (Path(self._scratch.name, name) for name in ("module.c", "module.so"))
        cython = [sys.executable, "-m", "cython", Path(self.root, f"{MODULE}.pyx")]
        subprocess.run([*cython, "-o", source], check=True)
        cc = ["cc", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-I", sysconfig.get_path("include")]
        subprocess.run([*cc, source, "-o", built], check=True)
        build_data["force_include"][str(built)] = MODULE + sysconfig.get_config_var("EXT_SUFFIX")
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version, build_data, artifact_path):
        self._scratch.cleanup()
