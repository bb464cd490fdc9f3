"""What differs between devices. The backend is chosen here, and nowhere else."""

import warnings
from functools import cache

from ..model.cards import is_nvidia
from ..model.runner import Runner, own_settings
from .base import Backend, UnavailableError
from .cpu import open_cpu
from .cuda import open_cuda
from .reference import ReferenceBackend

FASTEST = {"cpu": open_cpu, "cuda": open_cuda}


def choose_backend(runner: Runner) -> Backend:
    """The backend made for the model's device, or else the reference, which then says why."""
    with own_settings(runner.device):
        backend = _fastest(runner)
    model, info, verify = runner.model, runner.info, runner.verify
    backend.open_expanded = cache(lambda: choose_backend(Runner(model, info, verify)))
    return backend


def _fastest(runner: Runner) -> Backend:
    devices = {spec.device for spec in runner.specs} or {runner.device}
    device = next((one for one in devices if one.type == "cuda"), None) or devices.pop()
    kind = "rocm" if device.type == "cuda" and not is_nvidia(device) else device.type
    try:
        if kind not in FASTEST:
            raise UnavailableError("there is none for this device")
        return FASTEST[kind](runner)
    except UnavailableError as reason:
        if kind == "cuda" and runner.batched:
            name = type(runner.model).__name__
            warnings.warn(f"{name} decodes more slowly, without the Triton kernel: {reason}", stacklevel=2)
        return ReferenceBackend(runner, {f"the {kind} backend": str(reason)})
