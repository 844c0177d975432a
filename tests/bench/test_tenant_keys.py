from bench.tenants import keys
from tests.bench.support import linux_only, report_of

pytestmark = linux_only


def test_a_key_is_rotated_under_load_in_every_process():
    report = report_of("tenants.keys", "--tenants 20 --rotations 1 --only rotation")
    run = report["rotation"]
    assert run["streams"] > 0
    assert (run["failed"], run["old keys tried"], run["old keys served"]) == (0, 10, 0)
    assert list(keys.render(report))[-1] == "It passed."
