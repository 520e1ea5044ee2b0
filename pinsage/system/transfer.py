"""Move nested tensors to a GPU in one copy that the host does not wait for."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to every tensor in a nesting of tuples, lists and dataclasses."""
    if isinstance(value, Tensor):
        return function(value)
    if dataclasses.is_dataclass(value):
        value_type: Any = type(value)
        return value_type(
            *(map_tensors(function, getattr(value, name)) for name in value.__dataclass_fields__)
        )
    if isinstance(value, tuple | list):
        elements = [map_tensors(function, element) for element in value]
        return type(value)(*elements) if hasattr(value, "_fields") else type(value)(elements)
    return value


def list_tensors(value: object) -> list[Tensor]:
    """Return the tensors of a nesting, in the order of `map_tensors`."""
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return tensors


def pack_tensors(tensors: list[Tensor]) -> Tensor:
    """Copy host tensors into one pinned byte buffer, each at a multiple of 16 bytes."""
    buffer = torch.empty(sum(map(_get_padded_size, tensors)), dtype=torch.uint8, pin_memory=True)
    for view, tensor in zip(unpack_tensors(buffer, tensors), tensors, strict=True):
        view.copy_(tensor)
    return buffer


def unpack_tensors(buffer: Tensor, templates: list[Tensor]) -> list[Tensor]:
    """Return the views of a packed `buffer` that have the types and shapes of `templates`."""
    views = []
    start = 0
    for template in templates:
        views.append(
            buffer[start : start + template.nbytes].view(template.dtype).view(template.shape)
        )
        start += _get_padded_size(template)
    return views


def _get_padded_size(tensor: Tensor) -> int:
    return (tensor.nbytes + 15) // 16 * 16


def to_device(value: T, device: torch.device) -> T:
    """Return `value` with all its tensors on `device`."""
    if device.type == "cpu":
        return map_tensors(Tensor.cpu, value)
    host_tensors = [tensor for tensor in list_tensors(value) if tensor.is_cpu]
    if not host_tensors:
        return value
    buffer = pack_tensors(host_tensors).to(device, non_blocking=True)
    views = iter(unpack_tensors(buffer, host_tensors))
    return map_tensors(lambda tensor: next(views) if tensor.is_cpu else tensor, value)
