"""The connector's `kv_connector_extra_config`."""

from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from kvtransfer.format import KvDtype

_LEAST_DEFAULT_POOL_TOKENS = 16384
_Seconds = Annotated[float, Meta(gt=0, le=86400)]


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    wire_dtype: KvDtype | None = None
    wire_scale: Annotated[float, Meta(ge=2.0**-60, le=2.0**60)] = 1.0
    wire_pool_tokens: int | None = None
    transport: str = "auto"
    host: str | None = None
    advertise_host: str | None = None
    port: Annotated[int, Meta(ge=0, le=65535)] = 0
    kv_lease_duration: _Seconds = 30.0
    stall_seconds: _Seconds = 5.0
    require_rdma: bool = False
    checksums: bool = False

    def pool_tokens(self, max_model_len: int, block_size: int) -> int:
        """The wire pool holds the longest prompt, so a request that waits for room will get it."""
        tokens = self.wire_pool_tokens
        if tokens is None:
            tokens = max(max_model_len, _LEAST_DEFAULT_POOL_TOKENS)
        if tokens < max_model_len:
            raise ValueError(
                f"wire_pool_tokens is {tokens}, too few for a prompt of {max_model_len}. "
                "Raise it, or lower --max-model-len"
            )
        return -(-tokens // block_size) * block_size


def read_options(extra_config: Mapping[str, object]) -> Options:
    try:
        return msgspec.convert(extra_config, Options)
    except msgspec.ValidationError as error:
        raise ValueError(
            f"kv_connector_extra_config is wrong: {error}. The options are "
            f"{', '.join(Options.__struct_fields__)}; the dtypes are {', '.join(KvDtype)}"
        ) from None
