"""A party's file as a table: IDs in one canonical order, and columns typed when they are used."""

from parties.tables.readers.dispatch import list_data_files
from parties.tables.table import Table, read_table

__all__ = ["Table", "list_data_files", "read_table"]
