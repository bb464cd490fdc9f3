import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from kvpress_like.support.files import replacing

KILLED = """
import os, pathlib, sys
from kvpress_like.support.files import replacing
with replacing(pathlib.Path(sys.argv[1])) as partial:
    partial.write_text("half")
    partial.with_name(".tmp-of-a-library").write_text("half")
    os._exit(9)
"""


def write(path, text):
    with replacing(path) as partial:
        partial.write_text(text)


def test_the_next_write_removes_what_a_killed_one_left(tmp_path):
    (tmp_path / ".mine.partial").write_text("mine")
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "one"]).returncode == 9
    assert len(list(tmp_path.iterdir())) > 1
    write(tmp_path / "other", "whole")
    assert {path.name for path in tmp_path.iterdir()} == {".mine.partial", "other"}


def test_a_write_in_progress_is_left_alone(tmp_path):
    with replacing(tmp_path / "file") as partial:
        partial.write_text("slow")
        write(tmp_path / "file", "quick")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["slow"]


def test_concurrent_writes_all_succeed(tmp_path):
    texts = [str(number) * 100 for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda text: write(tmp_path / "file", text), texts))
    write(tmp_path / "last", "")
    assert (tmp_path / "file").read_text() in texts
    assert {path.name for path in tmp_path.iterdir()} == {"file", "last"}
