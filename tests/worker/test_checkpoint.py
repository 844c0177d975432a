"""Downloads by the real hub client, from a hub on loopback."""

import json
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from pdrouter.errors import UsageError
from pdrouter.worker.checkpoint import fetch

COMMITS = {"main": "a" * 40, "old": "b" * 40}
FILES = {
    "config.json": {"architectures": ["LlamaForCausalLM"]},
    "tokenizer.json": {},
    "model.safetensors.index.json": {"weight_map": {"w": "part-1.safetensors"}},
    "part-1.safetensors": "weights",
    "consolidated.safetensors": "the same again",
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        steps = urlsplit(self.path).path.split("/")
        commit = next((own for name, own in COMMITS.items() if {name, own} & {*steps}), "a" * 40)
        listing = [{"type": "file", "path": name, "size": 1, "oid": "0" * 40} for name in FILES]
        about = {"id": "a/b", "sha": commit, "siblings": [{"rfilename": name} for name in FILES]}
        data = json.dumps(FILES.get(steps[-1], listing if "tree" in steps else about)).encode()
        self.send_response(200)
        self.send_header("x-repo-commit", commit)
        self.send_header("etag", sha1(data).hexdigest())
        self.send_header("content-length", len(data))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def do_HEAD(self):
        self.do_GET()


def test_a_revisions_own_shards_are_fetched_and_its_commit_names_its_kv(tmp_path):
    code = (
        "from pdrouter.worker.checkpoint import fetch, identity\n"
        "for revision in (None, 'old', None): print(identity('a/b', fetch('a/b', revision)))"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        names = subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split()
        hub.shutdown()
    assert names == [f"a/b@{COMMITS[name]}" for name in ("main", "old", "main")]
    assert [path.name for path in tmp_path.rglob("*.safetensors")] == ["part-1.safetensors"] * 2


def test_a_folder_has_no_revision(tmp_path):
    with pytest.raises(UsageError, match="Leave out --revision"):
        fetch(str(tmp_path), "main")
