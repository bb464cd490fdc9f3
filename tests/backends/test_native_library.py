"""PyTorch's thread pool is found wherever its library was installed."""

import ctypes
import sys

import torch

from kvpress_like.backends.cpu import native
from kvpress_like.internals.pytorch import cpu_library


def test_the_library_need_not_be_inside_the_package(monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))  # as under conda, with no lib beside it
    monkeypatch.setattr(native, "_compiled", lambda *_: None)
    assert (
        native.Kernels(torch.float32).parallel == ctypes.cast(cpu_library().torch_parallel_for, ctypes.c_void_p).value
    )


def test_windows_is_asked_for_the_loaded_library_by_name(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(ctypes, "CDLL", str)
        found = cpu_library()
    assert found == "torch_cpu.dll"
