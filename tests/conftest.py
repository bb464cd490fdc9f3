import gc
import os
import tempfile

import pytest
import torch

# Both are read on import. Without a card Triton interprets its kernels, and no test sees the user's calibrations.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
ASSETS = tempfile.TemporaryDirectory()
os.environ["HF_ASSETS_CACHE"] = ASSETS.name

gc.set_threshold(50_000)  # the imports make millions of objects, and hardly any garbage

import transformers

import kvpress_like as kv

from .tiny import HUGE, tiny_model, tiny_pipeline, tiny_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """A collection that searches all that has been imported takes a second, and each out-of-memory retry makes one."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def pipe():
    """A tiny Llama that tests share, and so must not change."""
    return tiny_pipeline()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """The same tiny model and its tokenizer on disk, for commands that take --model."""
    folder = tmp_path_factory.mktemp("tiny-model")
    tiny_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def smol():
    """The real model. Mark tests that use it with `smol`."""
    return transformers.pipeline(kv.TASK, model=SMOL, dtype=torch.float32, device="cpu")


@pytest.fixture
def frugal(monkeypatch):
    """A pipeline whose tokenizer fails once it has been given a tenth of HUGE."""
    pipe, sizes = tiny_pipeline(), []
    encode = pipe.tokenizer.encode

    def counted(text, **options):
        sizes.append(len(text))
        assert sum(sizes) < len(HUGE) / 10
        return encode(text, **options)

    monkeypatch.setattr(pipe.tokenizer, "encode", counted)
    return pipe
