"""`python -m tests.measure.reports.screenshot` redraws the pictures of reports in the docs."""

import re
import subprocess
import tempfile
from pathlib import Path

from tests.gateway.admin.browser import chromium
from tests.support.processes import PDROUTER

DOCS = Path(__file__).parents[3] / "docs"
FLAGS = (
    "--config fleet.yaml --model gpt-oss-120b --workload gpt-oss-120b --policy least-loaded "
    "--concurrency 8,16,32,64,128,256,512,1024,2048 --out ."
)
PLAN = "plan --gpus h200=2,mi350x=2 --model llama-3.1-70b --out ."


def main():
    fleet = re.search(r"```yaml\n(.*?)```", (DOCS / "simulator.md").read_text(), re.S)[1]
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        Path(folder, "fleet.yaml").write_text(fleet)
        subprocess.run([*PDROUTER, "simulate", *FLAGS.split()], cwd=folder, check=True)
        page = browser.new_page(viewport={"width": 960, "height": 1400})
        page.goto(Path(folder, "report.html").as_uri())
        page.locator(".charts").screenshot(path=DOCS / "images/report-sweep.png")
        subprocess.run([*PDROUTER, *PLAN.split(), "--overwrite"], cwd=folder, check=True)
        page.goto(Path(folder, "plan.html").as_uri())
        last = page.locator("section").nth(3).bounding_box()
        top = {"x": 0, "y": 0, "width": 960, "height": last["y"] + last["height"] + 8}
        page.screenshot(path=DOCS / "images/report-plan.png", clip=top, full_page=True)


if __name__ == "__main__":
    main()
