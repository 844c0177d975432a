"""Takes docs/images/dashboard.png: `python -m tests.gateway.admin.screenshot`.

It needs chromium and pngquant on PATH, and an idle machine.
"""

import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random

import httpx
import yaml

from tests.gateway.admin.browser import chromium
from tests.pair_probe.support import pair_verdicts
from tests.support.processes import Server, wait_until

IMAGE = Path(__file__).parents[3] / "docs/images/dashboard.png"
MODEL = "llama-3.1-8b-emulated"
POOLS = (
    ("h200", "prefill", 2),
    ("mi350x", "decode", 2),
    ("h100", "prefill", 1),
    ("mi300x", "decode", 1),
)
CLIENTS = 14
TRAFFIC_SECONDS = 30


@contextmanager
def emulated_fleet():
    with ExitStack() as stack, tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:

        def worker(hardware, role):
            flags = ("--served-model-name", MODEL, "--transport", "tcp", "--kv-blocks", 2048)
            return stack.enter_context(
                Server("worker", "--emulate", hardware, "--role", role, *flags)
            )

        pools = [
            {
                "name": hardware,
                "role": role,
                "workers": [worker(hardware, role).url for _ in range(size)],
            }
            for hardware, role, size in POOLS
        ]
        targets = {"ttft_seconds": 0.5, "tpot_seconds": 0.02}
        yaml.safe_dump({"version": 1, "pools": pools, "targets": targets}, file)
        gateway = stack.enter_context(Server("serve", "--config", file.name, ready_path="/ready"))
        wait_until(lambda: pair_verdicts(gateway).keys() == {"ok"}, 60, "the pair probe")
        yield gateway


@contextmanager
def traffic(url):
    stop = threading.Event()
    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(_converse, url, Random(seed), stop) for seed in range(CLIENTS)]
        try:
            yield
        finally:
            stop.set()
    for client in clients:
        client.result()


def _converse(url, rng, stop):
    with httpx.Client(base_url=url, timeout=60) as http:
        while not stop.wait(rng.expovariate(2)):
            document = f"Report {rng.randrange(6)}. " * rng.randrange(200, 600)
            question = " ".join(f"w{rng.randrange(999)}" for _ in range(rng.randrange(100, 900)))
            body = {
                "model": MODEL,
                "messages": [{"role": "user", "content": document + question}],
                "max_tokens": rng.randrange(100, 400),
                "stream": True,
            }
            http.post("/v1/chat/completions", json=body).raise_for_status()


def main():
    with emulated_fleet() as gateway, chromium() as browser, traffic(gateway.url):
        page = browser.new_page(viewport={"width": 1280, "height": 800}, color_scheme="dark")
        page.goto(f"{gateway.url}/dashboard")
        page.wait_for_timeout(TRAFFIC_SECONDS * 1000)
        page.get_by_label("Max tokens").fill("12")
        page.get_by_role("button", name="Send").click()
        page.get_by_text("done in").wait_for()
        page.screenshot(path=IMAGE, full_page=True)
    subprocess.run(["pngquant", "--force", "--nofs", "--output", IMAGE, IMAGE], check=True)


if __name__ == "__main__":
    main()
