"""NVIDIA GPUs. Nothing imports Triton until a model is on one."""

import subprocess
from importlib.util import find_spec

import torch

from ...model.cards import VOLTA, computes_in, generation, is_nvidia
from ...model.runner import Runner
from ...support.errors import attempt
from ..base import Backend, UnavailableError

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
PROGRAMS_A_PROCESSOR = 2
COMPILED_BYTES = 2**26  # a smaller model would never win back the seconds that compiling takes
# Triton needs a C compiler, a recent card and enough shared memory. It asserts that libcuda is found.
BUILD_ERRORS = (RuntimeError, OSError, ImportError, AssertionError, subprocess.SubprocessError, ArithmeticError)


def open_cuda(runner: Runner) -> Backend:
    if reason := unsupported_reason(runner):
        raise UnavailableError(reason)
    with attempt(ImportError) as outcome:
        from triton import TritonError

        from .graphs import Recorder
        from .launch import check
        from .step import CudaBackend
    cards = list(dict.fromkeys(spec.device for spec in runner.specs))
    if outcome.failure is None:
        with attempt(TritonError, *BUILD_ERRORS) as outcome:
            for card in cards:
                check([spec for spec in runner.specs if spec.device == card])
    if outcome.failure is not None:
        raise UnavailableError(f"its first use failed with {outcome.failure}")
    programs = {c: PROGRAMS_A_PROCESSOR * torch.cuda.get_device_properties(c).multi_processor_count for c in cards}
    large = sum(weight.nbytes for weight in runner.model.parameters()) >= COMPILED_BYTES
    return CudaBackend(runner, programs, Recorder, "inductor" if large else None)


def unsupported_reason(runner: Runner) -> str | None:
    """Why the kernel cannot run this model, or None if it can."""
    if not runner.batched:
        return "the model runs on a Transformers Cache"
    if len({spec.device.type for spec in runner.specs}) > 1:
        return "some of its layers run on the CPU"
    if odd := next((spec.dtype for spec in runner.specs if spec.dtype not in DTYPES), None):
        return f"it does not take {odd}"
    for spec in runner.specs:
        if is_nvidia(spec.device) and generation(spec.device) < VOLTA:
            return f"{spec.device} is too old for Triton, which needs compute capability {VOLTA}.0"
        if not computes_in(spec.device, spec.dtype):
            return f"{spec.device} has no bfloat16: load the model in float16"
    return None if find_spec("triton") else "Triton is not installed"
