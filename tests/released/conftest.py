import shutil
from pathlib import Path

import pytest

from .answers import open_pipeline

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/contexts.json"))
assert RELEASES, "no release is recorded, so these tests would all be skipped"


@pytest.fixture(scope="package", params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path_factory):
    """A copy of the folder that `record.py` made of a release."""
    return shutil.copytree(request.param, tmp_path_factory.mktemp("released") / request.param.name)


@pytest.fixture(scope="package")
def pipe(release):
    """The model that the release was recorded with."""
    return open_pipeline(release / "model")
