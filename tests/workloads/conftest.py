import json

import pytest

from pdrouter.workloads.traces import read_traces


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Reads texts, bytes or lists of objects as traces. Returns the requests and the notes."""
    folder = tmp_path_factory.mktemp("traces")

    def load(*contents, **named):
        paths, notes = [folder / f"part{n}" for n in range(len(contents))], []
        for path, content in zip(paths, contents, strict=True):
            if isinstance(content, list):
                content = "\n".join(map(json.dumps, content))
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_traces(paths, note=notes.append, named=named), " ".join(notes)

    return load
