"""Changes how numbers are stored, and leaves their order alone."""

from enum import Enum, auto

import numpy as np

from kvtransfer.convert.arrays import arrays_for
from kvtransfer.convert.base import Array, Arrays
from kvtransfer.format import KvDtype


class Method(Enum):
    COPY = auto()
    # The same bits are worth half as much in e4m3fnuz, which a doubled scale makes up for.
    REINTERPRET = auto()
    REQUANTIZE = auto()


class Recoder:
    """One change of dtype and scales. The scales broadcast against the codes that it is given."""

    def __init__(
        self, arrays: Arrays, source: KvDtype, target: KvDtype, scale: Array, target_scale: Array
    ) -> None:
        ratio = np.asarray(_checked(scale) / _checked(target_scale))
        if ratio.size and (ratio == ratio.flat[0]).all():
            ratio = np.asarray(ratio.flat[0])
        self.method = Method.REQUANTIZE
        if source is target and (ratio == 1).all():
            self.method = Method.COPY
        elif (source, target) == (KvDtype.FP8_E4M3FN, KvDtype.FP8_E4M3FNUZ) and (
            ratio == 0.5
        ).all():
            self.method = Method.REINTERPRET
        self._arrays, self._source, self._target = arrays, source, target
        self._ratio = arrays.from_numpy(ratio)

    def recode(self, codes: Array) -> tuple[Array, int]:
        if self.method is Method.REQUANTIZE:
            return self._arrays.requantize(codes, self._source, self._target, self._ratio)
        if self.method is Method.REINTERPRET:
            return self._arrays.fn_to_fnuz(codes), 0
        return self._arrays.copy(codes), 0


def _checked(scale: Array) -> Array:
    array = np.asarray(scale.tolist() if hasattr(scale, "tolist") else scale, np.float32)
    if not ((array >= 2.0**-60) & (array <= 2.0**60)).all():
        raise ValueError("every scale must be a positive number from 2**-60 to 2**60")
    return array


def convert_values(
    values: Array,
    source: KvDtype,
    target: KvDtype,
    *,
    source_scale: Array = 1.0,
    target_scale: Array = 1.0,
) -> tuple[Array, int]:
    """Returns `values` stored as `target`, and how many were clipped to its range.

    `values` is a numpy array or a torch tensor, with any strides, whose elements are as wide as
    `source`: its own dtype does not matter. Each scale is a number, or an array that broadcasts
    against it. A tensor comes back with the torch dtype of `target`, on the same device. A numpy
    array comes back as unsigned integers, to be viewed as whichever type the caller has for it.
    """
    source, target = KvDtype(source), KvDtype(target)
    if values.itemsize != source.itemsize or not values.ndim:
        raise ValueError(f"{source} needs an array of {source.itemsize}-byte elements")
    arrays = arrays_for(values)
    recoder = Recoder(arrays, source, target, source_scale, target_scale)
    result, saturated = recoder.recode(arrays.codes(values, source))
    if isinstance(result, np.ndarray):
        return result, saturated
    from kvtransfer.convert.torch_arrays import TORCH_DTYPES

    return result.view(TORCH_DTYPES[target]), saturated
