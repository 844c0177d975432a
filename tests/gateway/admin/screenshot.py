"""Takes docs/images/dashboard.png: `python -m tests.gateway.admin.screenshot`.

It needs chromium and pngquant on PATH, and an idle machine.
"""

import signal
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
from tests.support.processes import Server, wait_until

IMAGE = Path(__file__).parents[3] / "docs/images/dashboard.png"
MODEL = "llama-3.1-8b-emulated"
POOLS = (
    ("h200", "prefill", 2),
    ("mi350x", "decode", 2),
    ("h100", "prefill", 1),
    ("mi300x", "decode", 1),
)
TENANTS = ("support", "search", "agents")
ADMIN_KEY = "admin"
CLIENTS = 12
TRAFFIC_SECONDS = 20


@contextmanager
def emulated_fleet():
    with ExitStack() as stack, tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:

        def worker(hardware, role):
            flags = ("--served-model-name", MODEL, "--transport", "tcp", "--kv-blocks", 2048)
            return stack.enter_context(
                Server("worker", "--emulate", hardware, "--role", role, *flags)
            )

        workers = {name: [worker(name, role) for _ in range(size)] for name, role, size in POOLS}
        fleet = {
            "version": 1,
            "pools": [
                {"name": name, "role": role, "workers": [it.url for it in workers[name]]}
                for name, role, _ in POOLS
            ],
            "targets": {"ttft_seconds": 1, "tpot_seconds": 0.03},
            "tenants": [{"name": name, "keys": [name]} for name in TENANTS],
            "admin_key": ADMIN_KEY,
        }
        yaml.safe_dump(fleet, file)
        gateway = stack.enter_context(Server("serve", "--config", file.name, ready_path="/ready"))
        wait_until(lambda: _verdicts(gateway.url).keys() == {"ok"}, 60, "the pair probe")
        yield gateway, workers["mi350x"][1]


def _verdicts(url):
    status = httpx.get(f"{url}/admin/status", headers={"x-api-key": ADMIN_KEY}).json()
    return status["pairs"]["verdicts"]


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
    key = {"x-api-key": rng.choice(TENANTS)}
    with httpx.Client(base_url=url, timeout=60, headers=key) as http:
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
    with emulated_fleet() as (gateway, victim), chromium() as browser, traffic(gateway.url):
        page = browser.new_page(viewport={"width": 1280, "height": 1400}, color_scheme="dark")
        page.goto(f"{gateway.url}/dashboard")
        page.get_by_label("Key", exact=True).fill(ADMIN_KEY)
        page.keyboard.press("Enter")
        page.wait_for_timeout(TRAFFIC_SECONDS * 1000)
        victim.process.send_signal(signal.SIGSTOP)
        page.locator("#problems").get_by_text("stalled").wait_for()
        page.wait_for_timeout(2500)
        pool = page.locator(".pool").first.bounding_box()
        top = {"x": 0, "y": 0, "width": 1280, "height": pool["y"] + pool["height"] + 12}
        page.screenshot(path=IMAGE, full_page=True, clip=top)
        victim.process.send_signal(signal.SIGCONT)
    subprocess.run(["pngquant", "--force", "--nofs", "--output", IMAGE, IMAGE], check=True)


if __name__ == "__main__":
    main()
