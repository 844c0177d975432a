"""Conversion in torch, on the tensor's own device."""

import torch

from kvtransfer.convert.base import LARGEST, Array
from kvtransfer.format import KvDtype

TORCH_DTYPES = {
    KvDtype.FP8_E4M3FN: torch.float8_e4m3fn,
    KvDtype.FP8_E4M3FNUZ: torch.float8_e4m3fnuz,
    KvDtype.FP8_E5M2: torch.float8_e5m2,
    KvDtype.BFLOAT16: torch.bfloat16,
    KvDtype.FLOAT16: torch.float16,
    KvDtype.FLOAT32: torch.float32,
}
CODES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class TorchArrays:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.chunk = 1 << (18 if device.type == "cpu" else 24)

    def codes(self, array: Array, dtype: KvDtype) -> Array:
        return array.view(CODES[dtype.itemsize])

    def is_contiguous(self, array: Array) -> bool:
        return bool(array.is_contiguous())

    def from_numpy(self, array: Array) -> Array:
        return torch.from_numpy(array).to(self._device)

    def copy(self, codes: Array) -> Array:
        return codes.clone()

    def fn_to_fnuz(self, codes: Array) -> Array:
        is_nan = codes & 0x7F == 0x7F
        return codes.masked_fill(codes == 0x80, 0).masked_fill_(is_nan, 0x80)

    def requantize(
        self, codes: Array, source: KvDtype, target: KvDtype, ratio: Array
    ) -> tuple[Array, int]:
        largest = LARGEST[target]
        values = codes.view(TORCH_DTYPES[source]).float() * ratio
        saturated = int(torch.count_nonzero(values.abs() > largest))
        result = values.clamp_(-largest, largest).to(TORCH_DTYPES[target])
        return self.codes(result, target), saturated

    def wait(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.current_stream(self._device).synchronize()
