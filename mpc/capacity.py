"""Size limits on the jobs that a role accepts."""

from dataclasses import dataclass

from mpc.errors import InputError


@dataclass(frozen=True)
class Capacity:
    max_rows: int = 100_000_000
    max_cells: int = 2**62  # Rows times model columns.

    def check_size(self, row_count: int, column_count: int = 0) -> None:
        """Raise InputError past a limit. `row_count` is private, so only the log shows it."""
        if row_count > self.max_rows:
            message = f"limits.rows allows at most {self.max_rows:,} rows"
            raise InputError(message, f"not {row_count:,}")
        if row_count * column_count > self.max_cells:
            message = f"limits.cells allows at most {self.max_cells:,} cells"
            raise InputError(message, f"not {row_count:,} x {column_count:,}")

    def check_value_count(self, value_count: int) -> None:
        """Count each value in a table's bags as a cell. `value_count` is private to the site."""
        if value_count > self.max_cells:
            raise InputError(f"limits.cells allows at most {self.max_cells:,} values in all bags")
