"""Small tables that the host makes for a device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def sent(values: Any, device: torch.device) -> Tensor:
    """A list or a tensor of the host, on `device`. A plain copy to a card would wait for all its queued work.

    Only CUDA has read the source by the time it returns: MPS and XPU would read it after it is freed.
    """
    host = values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")
    return host.to(device, non_blocking=device.type == "cuda")


def beside(tensor: Tensor, values: Any) -> Tensor:
    """An array, `sent` to the device of a tensor."""
    return sent(torch.from_numpy(np.ascontiguousarray(values)), tensor.device)
