"""Small tables that the host makes for a device."""

from typing import Any

import torch
from torch import Tensor


def sent(values: Any, device: torch.device) -> Tensor:
    """A list or a tensor of the host, on `device`. A plain copy to a card would wait for all its queued work."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")
