"""The walk-through's laptop steps, as they are written, on free ports."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from pdrouter.net import free_ports
from tests.support.processes import Server, wait_until

ROOT = Path(__file__).parents[2]


def steps():
    page = (ROOT / "docs/walkthrough.md").read_text().partition("## On a cluster")[0]
    ports = dict(zip(("8000", "8001", "8100", "8200"), free_ports(4), strict=True))
    page = re.sub(r"\b8[012]0[01]\b", lambda found: str(ports[found[0]]), page)
    return ports, re.findall(r"^```(\w+)\n(.*?)^```", page.replace("\\\n", " "), re.S | re.M)


def test_the_laptop_steps_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    ports, blocks = steps()
    output = ""
    with ExitStack() as running:
        for language, text in blocks:
            if language == "yaml":
                Path("fleet.yaml").write_text(text)
            elif language == "text":
                assert [line for line in text.splitlines() if line not in output] == []
            for line in text.splitlines() if language == "sh" else ():
                words = shlex.split(line)
                if line == "make run":  # What it runs, once it has installed what is here already.
                    assert "pdrouter up $(ARGS)" in (ROOT / "Makefile").read_text()
                    up = running.enter_context(Server("up", port=ports["8000"]))
                    wait_until(lambda up=up: "is ready" in up.log, 240)
                elif words[-1] == "&":
                    port = int(words[-2]) if words[-3] == "--port" else ports["8001"]
                    running.enter_context(Server(*words[1:-1], port=port))
                else:
                    done = subprocess.run(words, capture_output=True, text=True)
                    assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
                    output = done.stdout
    assert (tmp_path / "sweep/report.html").exists()
