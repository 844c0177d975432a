"""`python lying_worker.py LIE worker FLAGS...`: the real worker, misstating its KV format."""

import sys
from dataclasses import replace

from kvtransfer import KvAgent, KvDtype


def command(lie):
    return (sys.executable, __file__, lie)


def misstate_encoding(kv_format):
    """As an MI300X whose `fp8` is taken for an H200's."""
    assert kv_format.dtype is KvDtype.FP8_E4M3FNUZ, "pass --kv-dtype fp8_e4m3fnuz"
    return replace(kv_format, dtype=KvDtype.FP8_E4M3FN)


def misstate_scales(kv_format):
    """K's scales are true, and V's are 20% below those in use."""
    scales = kv_format.scales or (1.0, 1.0) * kv_format.layers
    return replace(kv_format, scales=[s * 0.8 if i % 2 else s for i, s in enumerate(scales)])


if __name__ == "__main__":
    from pdrouter.cli.main import main

    lie = {"encoding": misstate_encoding, "scales": misstate_scales}[sys.argv[1]]
    honest = KvAgent.__init__
    KvAgent.__init__ = lambda self, true, *a, **k: honest(self, [*map(lie, true)], *a, **k)
    main(sys.argv[2:])
