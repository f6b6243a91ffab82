"""Writes a data frame as Parquet, for a party's process to read."""

from pathlib import Path

import pandas as pd
import pyarrow as pa

from mpc.errors import InputError


def write_frame(party: str, frame: object, path: Path) -> None:
    if not isinstance(frame, pd.DataFrame):
        type_name = type(frame).__name__
        raise InputError(f"{party}: give a file's path or a pandas frame, not {type_name}")
    frame = frame.rename(columns=str)
    if frame.columns.has_duplicates:
        duplicate = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"{party}: more than one column is named {duplicate!r}")
    index_columns = [n for n in frame.index.names if n is not None and n not in frame.columns]
    frame = pd.concat([frame.index.to_frame()[index_columns], frame], axis=1)
    categorical_columns = []
    for name, column in frame.items():
        if isinstance(column.dtype, pd.CategoricalDtype):  # Parquet keeps only the order of text.
            levels = list(map(str, column.cat.categories))
            if len(set(levels)) < len(levels):
                raise InputError(f"{party}: column {name!r} has two categories with the same text")
            frame[name] = column.cat.rename_categories(levels)
            categorical_columns.append(name)
        elif column.dtype == object and pd.api.types.infer_dtype(column).startswith("mixed"):
            frame[name] = column.astype("string")
    try:
        # Only a dictionary page stores the order of the levels, so it must hold all of them.
        frame.to_parquet(
            path,
            index=False,
            compression=None,
            use_dictionary=categorical_columns,
            dictionary_pagesize_limit=1 << 30,
        )
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(f"{party}: the frame cannot be stored: {error.args[-1]}") from None
