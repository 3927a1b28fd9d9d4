"""Makes tensors from the calls that a pickle describes, as views of the file's bytes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fidfleet_workers.checkpoints.errors import expands_too_much
from fidfleet_workers.checkpoints.placeholders import Global, Placeholder

_DTYPES = {
    f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)
}
_QUANTIZED_TO_INTEGER = {torch.qint8: torch.int8, torch.qint32: torch.int32}
_QUANTIZED_TO_INTEGER |= dict.fromkeys((torch.quint8, torch.quint4x2, torch.quint2x4), torch.uint8)
_SPARSE_LAYOUTS = {
    str(layout): layout
    for layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
}
_PLAIN_TYPES = (Global("torch.Tensor"), Global("torch.nn.parameter.Parameter"))


@dataclass(frozen=True, eq=False)
class Storage:
    """The bytes behind one or more tensors, and the dtype that they were saved with."""

    data: torch.Tensor  # (bytes,) uint8
    dtype: torch.dtype


def storage_dtype(kind: Global) -> torch.dtype:
    """Return the dtype of a class such as torch.FloatStorage, or uint8 for an unknown class.

    A quantized storage is read as plain integers.
    """
    try:
        dtype: torch.dtype = torch.serialization.StorageType(kind.name.rpartition(".")[2]).dtype
    except KeyError:
        return torch.uint8
    return _QUANTIZED_TO_INTEGER.get(dtype, dtype)


def to_bytes_tensor(data: memoryview | bytes | bytearray, item_size: int) -> torch.Tensor:
    """View `data` as a uint8 tensor, copying it only if it is not aligned to `item_size` bytes."""
    if not len(data):
        return torch.empty(0, dtype=torch.uint8)
    tensor = torch.frombuffer(data, dtype=torch.uint8)
    return tensor.clone() if tensor.data_ptr() % item_size else tensor  # a new tensor is aligned


def build_tensor(call: Placeholder) -> object:
    """Build the tensor that a pickled `call` describes. Return any other call unchanged."""
    match call.name.removeprefix("torch._utils._rebuild_"), call.arguments:
        case "torch.Size", (tuple(size),):
            return size
        case "tensor" | "tensor_v2", (Storage() as storage, offset, size, stride, *rest):
            return _with_flags(_view(storage, storage.dtype, offset, size, stride), rest[2:])
        case "tensor_v3", (Storage() as storage, offset, size, stride, _, _, Global(dtype), *rest):
            return _with_flags(_view(storage, _DTYPES[dtype], offset, size, stride), rest)
        case "parameter" | "parameter_with_state" | "device_tensor_from_cpu_tensor", (data, *_):
            return data
        case "device_tensor_from_numpy", (Placeholder() as array, *_):
            return array_to_tensor(array)
        case "torch._tensor._rebuild_from_type_v2", (Global(name), Global() as kind, tuple(a), _):
            if name.startswith("torch._utils.") and kind in _PLAIN_TYPES:
                return build_tensor(Placeholder(name, a))
        case "sparse_tensor", (Placeholder(_, (str(layout),)), tuple(parts)):
            return _sparse(layout, parts)
        case "qtensor", (Storage() as storage, offset, size, stride, tuple(scheme), *_):
            return _quantized(_view(storage, storage.dtype, offset, size, stride), scheme[1:])
    return call


def array_to_tensor(array: Placeholder) -> torch.Tensor | None:
    """Convert a pickled NumPy array of numbers to a tensor. Return None for any other object."""
    if not array.name.startswith("numpy."):
        return None
    match array.state or array.arguments:
        case (_, tuple(shape), Placeholder() as kind, fortran, bytes(data)):
            order: Any = "F" if fortran else "C"
        case bytes(data) | bytearray(data), Placeholder() as kind, tuple(shape), "C" | "F" as order:
            pass
        case _:
            return None
    match kind.arguments, kind.state:
        case ("f2" | "f4" | "f8" | "i4" | "i8" | "u1" | "b1" as code, *_), (_, "<" | "|", *_):
            return torch.from_numpy(np.frombuffer(data, code).reshape(shape, order=order))
    return None


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors have equal shape, dtype, layout and values. NaN equals NaN."""
    if first is second:
        return True
    if (first.shape, first.dtype, first.layout) != (second.shape, second.dtype, second.layout):
        return False
    if first.layout != torch.strided or first.is_quantized:
        first, second = first.to_dense().dequantize(), second.to_dense().dequantize()
    return bool(((first == second) | ((first != first) & (second != second))).all())


def data_address(tensor: torch.Tensor) -> int:
    """Identify a tensor by its memory, which a parameter shares with its state dict entry."""
    return tensor.data_ptr() if tensor.layout == torch.strided else id(tensor)


def _view(
    storage: Storage, dtype: torch.dtype, offset: Any, size: Any, stride: Any
) -> torch.Tensor:
    if len(size) > 64:
        raise expands_too_much()
    whole = len(storage.data) - len(storage.data) % dtype.itemsize
    items = storage.data[:whole].view(dtype) if whole else torch.empty(0, dtype=dtype)
    # No bounds check is needed: as_strided refuses a view that extends beyond the storage.
    return items.as_strided(size, stride, items.storage_offset() + offset)


def _with_flags(tensor: torch.Tensor, metadata: list[Any]) -> torch.Tensor:
    """Restore a lazy conjugation or negation, which torch saves as a flag on the original."""
    flags = metadata[0] if metadata and metadata[0] else {}
    tensor = tensor.conj() if flags.get("conj") else tensor
    return torch._neg_view(tensor) if flags.get("neg") else tensor


def _check_not_expanded(*parts: object) -> None:
    for part in parts:
        if isinstance(part, torch.Tensor) and part.numel() > part.untyped_storage().nbytes():
            raise expands_too_much()


def _sparse(layout: str, parts: tuple[Any, ...]) -> torch.Tensor:
    _check_not_expanded(*parts)
    if layout == "torch.sparse_coo":
        return torch.sparse_coo_tensor(*parts[:3], check_invariants=True)
    return torch.sparse_compressed_tensor(
        *parts[:4], layout=_SPARSE_LAYOUTS[layout], check_invariants=True
    )


def _quantized(integers: torch.Tensor, scheme: tuple[Any, ...]) -> torch.Tensor:
    _check_not_expanded(integers)
    if len(scheme) == 2:  # (scale, zero point); per-channel quantization adds an axis
        return torch._make_per_tensor_quantized_tensor(integers, *scheme)
    return torch._make_per_channel_quantized_tensor(integers, *scheme)
