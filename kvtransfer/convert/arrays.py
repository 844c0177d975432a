"""The array library that an array belongs to."""

from kvtransfer.convert.base import Array, Arrays


def arrays_for(array: Array) -> Arrays:
    if hasattr(array, "data_ptr"):
        from kvtransfer.convert.torch_arrays import TorchArrays

        return TorchArrays(array.device)
    from kvtransfer.convert.numpy_arrays import NumpyArrays

    return NumpyArrays()
