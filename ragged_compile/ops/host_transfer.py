"""The only ways in which planning crosses between host and device."""

from collections.abc import Sequence

import torch
from torch import Tensor


def on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def download(tensor: Tensor) -> Tensor:
    return tensor.cpu()


def start_download(tensor: Tensor) -> Tensor:
    """Queues a copy to the host. The result holds its values only after the stream's next wait."""
    return tensor.to("cpu", non_blocking=True)


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Brings boolean and int32 tensors to the host, with a single read from the device."""
    remote = [tensor for tensor in tensors if not on_host(tensor)]
    if len(remote) < 2:
        return [tensor if on_host(tensor) else download(tensor) for tensor in tensors]
    joined = download(torch.cat([tensor.flatten().to(remote[0].device) for tensor in remote]))
    parts = iter(joined.split([tensor.numel() for tensor in remote]))
    return [tensor if on_host(tensor) else next(parts).view(tensor.shape).to(tensor.dtype) for tensor in tensors]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor to the device without waiting. torch reuses a pinned block only after its copy is done."""
    if device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
