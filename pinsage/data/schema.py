"""How a log is read: its column names, date order, time unit and encoding."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class ColumnSchema:
    """The role of each column of a log. A run stores it, and reads its updates in the same way."""

    user: str
    item: str
    time: str | None = None
    weight: str | None = None
    date_order: str | None = None
    labels: tuple[str, ...] = ()  # item columns that are read as text
    numbers: tuple[str, ...] = ()  # item columns that are read as numbers
    names: tuple[str, ...] = ()  # of all columns, for a file without a header
    encoding: str = ""  # of the files that are not Unicode
    event_type: str | None = None
    time_unit: float | None = None  # seconds per unit of the parsed times, if that is known
    item_key: str | None = None  # the id column of the items table, if it is not `item`
    item_names: tuple[str, ...] = ()  # of all columns, for an items table without a header

    def to_state(self) -> dict[str, Any]:
        """Return the fields as strings, floats, lists and None."""
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in asdict(self).items()
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "ColumnSchema":
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in state.items()
        }
        return cls(**fields)


def parse_column_names(names: str | Sequence[str]) -> tuple[str, ...]:
    """Convert `"user,item"`, or a sequence of names, to a tuple of names."""
    if isinstance(names, str):
        names = names.split(",") if names else ()
    return tuple(name.strip() for name in names)
