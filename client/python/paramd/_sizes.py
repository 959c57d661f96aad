"""Refuses to copy a table into this process if it is too large for that."""

from paramd._embedding import EmbeddingTable
from paramd._errors import ResourceExhausted


def check_contents_fit(table: EmbeddingTable, most_bytes: int, remedy: str) -> None:
    """`remedy` ends the error's message."""
    stats = table.stats()
    size = stats.rows * (16 + 4 * (table.dim + table.state_size)) + stats.candidates * 24
    if size > most_bytes:
        raise ResourceExhausted(
            f"the table {table.name!r} would take {size} bytes in this process, which is more than the limit of "
            f"{most_bytes}. {remedy}"
        )
