"""Runs the notebooks, each in a scratch folder, and fails on the first error. With --save, keeps their outputs."""

import argparse
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(Path(__file__).parent.glob("*.ipynb")))
    parser.add_argument("--save", action="store_true", help="write the outputs back into the notebooks")
    arguments = parser.parse_args()
    for path in arguments.notebooks:
        notebook = nbformat.read(path, as_version=4)
        with tempfile.TemporaryDirectory() as folder:
            NotebookClient(notebook, timeout=1800, record_timing=False).execute(cwd=folder)
        if arguments.save:
            for cell in notebook.cells:
                if cell.cell_type == "code":  # Loading bars and warnings describe one machine, not the product.
                    cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            nbformat.write(notebook, path)
        print(f"{path}: ok")


if __name__ == "__main__":
    main()
