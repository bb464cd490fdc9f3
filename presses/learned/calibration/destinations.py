"""Where a calibration's files go. All of it is checked before the work starts."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..artefact import file_name, read_header
from ..base import PathLike


def destinations(output: PathLike, kinds: Sequence[str]) -> list[Path]:
    """A file for each kind. `output` is a folder if it is one, ends in a separator, or has to hold several files."""
    path = Path(output).expanduser()
    in_folder = len(kinds) > 1 or path.is_dir() or os.fspath(output).endswith(("/", os.sep))
    files = [path / file_name(kind) for kind in kinds] if in_folder else [path]
    existing = next(folder for folder in files[0].absolute().parents if folder.exists())
    if not existing.is_dir():
        raise NotADirectoryError(f"cannot write {files[0]}: {existing} is not a folder")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write {files[0]}: {existing} is read-only")
    return files


def check_replaceable(path: Path, kind: str) -> None:
    """Only an empty file, or an earlier calibration of the same kind, may be overwritten."""
    if path.exists() and not (path.is_file() and path.stat().st_size == 0):
        header = read_header(path)
        if header is None or header.kind != kind:
            raise FileExistsError(f"{path} exists and is not a calibration for {kind}: remove it, or write elsewhere")
