"""Helpers that write a file and read it back, or build a one-column table."""

import pyarrow as pa

from pinsage.io.readers import read_table
from pinsage.io.table import Table

COLUMNS = ["user", "title", "item"]


def get_rows(table, columns):
    return [list(row) for row in zip(*map(table.get_text, columns), strict=True)]


def round_trip_file(directory, data, columns=COLUMNS, file_name="a.csv", **options):
    """Write `data` to a file, and return the rows that `read_table` reads from it."""
    path = directory / file_name
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return get_rows(read_table(path, columns, **options), columns)


def build_table(*values, separator=","):
    """Return a table named `file` whose only column, `x`, holds `values`."""
    table = Table.from_arrow(pa.table({"x": values}), "file")
    return Table(table.source, table.cells, table.row_numbers, separator)
