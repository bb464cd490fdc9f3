import pytest

from .reference import captured_layers


@pytest.fixture(scope="session")
def layer(pipe):
    """The tiny model's middle layer after a prefill of 152 tokens: 2 heads of 2 query heads, of size 16."""
    return captured_layers(pipe)[1]
