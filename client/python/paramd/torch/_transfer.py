"""Moves tensors between their devices and NumPy. All that one call moves to or from a device goes in one transfer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from paramd._keys import Floats
from paramd._library import extension

_ALIGNMENT = 8  # of each tensor in a buffer of bytes, which is enough for any type that is sent


def _host_buffer(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """PyTorch keeps freed pinned buffers, and reuses one only when the transfers from it are over."""
    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def _as_plain_floats(tensor: torch.Tensor) -> torch.Tensor:
    if tensor._is_zerotensor():  # It has no memory.
        return torch.zeros(tensor.shape, dtype=torch.float32, device="cpu")
    if tensor.dtype is torch.float32 and not (tensor.requires_grad or tensor.is_sparse or tensor.is_neg()):
        return tensor
    return tensor.detach().to_dense().float().resolve_neg()


def to_arrays(tensors: Sequence[torch.Tensor | None]) -> list[Any]:
    """Floats become float32. An array may share its tensor's memory."""
    arrays: list[Any] = [None] * len(tensors)
    elsewhere: dict[torch.device, dict[int, torch.Tensor]] = {}
    for index, tensor in enumerate(tensors):
        if tensor is None:
            continue
        if tensor.dtype is not torch.int64 and tensor.is_floating_point():
            tensor = _as_plain_floats(tensor)
        if tensor.is_cpu:
            arrays[index] = tensor.numpy()
        else:
            elsewhere.setdefault(tensor.device, {})[index] = tensor
    for on_device in elsewhere.values():
        for index, tensor in zip(on_device, fetch(list(on_device.values()))):
            arrays[index] = tensor.numpy()
    return arrays


def copy_of_rows(array: Floats, dim: int) -> Floats:
    """A contiguous matrix of that width."""
    copy: Floats | None = extension().copy_of_columns(array)
    return np.array(array, order="C").reshape(-1, dim) if copy is None else copy


def fetch(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies tensors of any types from one device to the host. One that is listed several times is sent once."""
    device, pieces, size = tensors[0].device, [], 0
    padding = torch.zeros(_ALIGNMENT, dtype=torch.uint8, device=device)
    spans: dict[int, slice] = {}
    for tensor in tensors:
        if id(tensor) not in spans:
            spans[id(tensor)] = slice(size, size + tensor.nbytes)
            flat = tensor.reshape(-1)
            dense = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
            gap = -tensor.nbytes % _ALIGNMENT
            pieces += [dense.view(torch.uint8), padding[:gap]]
            size += tensor.nbytes + gap
    host = _host_buffer(size, torch.uint8, device).copy_(torch.cat(pieces))
    return [host[spans[id(tensor)]].view(tensor.dtype).view(tensor.shape) for tensor in tensors]


def to_tensors(arrays: Sequence[Floats], devices: Sequence[torch.device | None]) -> list[torch.Tensor]:
    """None stands for the CPU, where a tensor takes over its array."""
    tensors = list(map(torch.from_numpy, arrays))
    for device in set(filter(None, devices)):
        places = [index for index, wanted in enumerate(devices) if wanted == device]
        for index, tensor in zip(places, send([arrays[index] for index in places], device)):
            tensors[index] = tensor
    return tensors


def send(arrays: Sequence[Floats], device: torch.device) -> list[torch.Tensor]:
    """Each tensor has memory of its own, as the outputs of an op must."""
    sizes = [array.size for array in arrays]
    host = _host_buffer(sum(sizes), torch.float32, device)
    np.concatenate([array.ravel() for array in arrays], out=host.numpy())
    pieces = host.to(device, non_blocking=True).split_with_sizes(sizes)
    return [piece.view(array.shape).clone() for piece, array in zip(pieces, arrays)]
