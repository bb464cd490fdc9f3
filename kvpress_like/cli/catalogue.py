"""`presses`."""

from rich.console import Console
from rich.table import Table


def presses() -> None:
    """List the presses by name."""
    from ..presses import registry

    table = Table(box=None, pad_edge=False)
    table.add_column("Name", no_wrap=True)
    table.add_column("What it does")
    for name in sorted(registry.PRESSES, key=str.lower):
        table.add_row(name, registry.describe(name))
    Console(markup=False, highlight=False).print(table)
