"""Record a release: `python -m tests.released.record NAME`, on a checkout of that release.

It makes the folder tests/released/NAME, which the tests then find. Commit that folder, and never change it.
"""

import argparse
import shutil
from contextlib import chdir
from pathlib import Path

import kvpress_like as kv

from ..tiny import tiny_model, tiny_tokenizer
from . import snapshots
from .answers import open_pipeline
from .commands import describe_commands
from .recording import names, routes, stored
from .serving import serving

ROOT = Path(__file__).parents[2]


def record(seed):
    """Into the current folder, so that the files name each other by relative paths."""
    # The weights are stored, since a seed need not give the same ones in another version of PyTorch.
    tiny_model(seed=seed, hidden_size=32, intermediate_size=48, initializer_range=0.3).save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    pipe = open_pipeline("model")
    with serving("model") as client:
        served = routes.server(client)
    files = {
        "calls": stored.calls(pipe),
        "contexts": stored.contexts(pipe),
        "calibrations": stored.calibrations(pipe),
        "evaluation": stored.evaluation(),
        "server": served,
        "commands": describe_commands(),
        "presses": names.presses(),
        "lists": names.lists(),
        "api": names.api(),
    }
    shutil.copy(ROOT / "docs" / "writing-a-press.md", "writing-a-press.txt")  # formatters rewrite the code in .md
    for name, entries in files.items():
        snapshots.write(Path(f"{name}.json"), entries)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the release's version or commit")
    parser.add_argument("--seed", type=int, default=0, help="of the model; take another if an answer is a near tie")
    given = parser.parse_args()
    if Path(kv.__file__).parents[1] != ROOT:
        parser.error(f"kvpress_like comes from {kv.__file__}, and not from this checkout")
    folder = Path(__file__).parent / given.name
    folder.mkdir()
    try:
        with chdir(folder):
            record(given.seed)
    except BaseException:
        shutil.rmtree(folder)
        raise


if __name__ == "__main__":
    main()
