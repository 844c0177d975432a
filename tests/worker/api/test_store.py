import pytest

from pdrouter.worker.api import store
from pdrouter.worker.errors import ApiError


@pytest.mark.parametrize(("limit", "value"), [("MAX_RESPONSES", 2), ("MAX_BYTES", 2500)])
def test_the_least_recently_used_response_makes_room(monkeypatch, limit, value):
    monkeypatch.setattr(store, limit, value)
    responses = store.ResponseStore()
    for name in "abbc":
        responses.put({"id": name, "output": []}, [{"content": "x" * 1000}])
        responses.get("a")
    assert b'"c"' in responses.get("c").response
    with pytest.raises(ApiError, match="'b' not found"):
        responses.get("b")
