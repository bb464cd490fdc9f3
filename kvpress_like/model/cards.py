"""What a GPU's maker and generation allow. Each card is asked apart, since one machine may mix them."""

import torch

VOLTA, AMPERE = 7, 8  # the first with Triton, and the first with FlashAttention and bfloat16


def is_nvidia(device: torch.device) -> bool:
    """ROCm also calls its cards "cuda", and gives them generations of its own."""
    return device.type == "cuda" and torch.version.hip is None


def generation(device: torch.device) -> int:
    """The major compute capability of an NVIDIA card, and 0 for any other device."""
    return torch.cuda.get_device_capability(device)[0] if is_nvidia(device) else 0


def computes_in(device: torch.device, dtype: torch.dtype) -> bool:
    """False where PyTorch only emulates the dtype, so that no fused kernel takes it."""
    return dtype != torch.bfloat16 or not is_nvidia(device) or generation(device) >= AMPERE


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and generation(device) >= AMPERE


def has_grouped_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether all experts' products are one kernel. Elsewhere PyTorch loops over them, and waits for the card."""
    return dtype == torch.bfloat16 and generation(device) in (9, 10)
