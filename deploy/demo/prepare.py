"""Give each member of the demo its configuration, key, certificates and part of the table.

    python prepare.py DIRECTORY

The members are the TOML files beside this one, and each gets DIRECTORY/NAME. A second run keeps the
keys, and touches no file that is already right, so it is safe while the daemons run.
"""

import sys
from pathlib import Path

import pandas as pd

from parties.config import read_config
from parties.storage.store import write_atomically
from parties.transport.key_files import write_identity
from ssglm.cli.demo import load_table

_DAYS = 3650
_COPIES = 6  # For the members with Dask. One copy is one chunk, which would stay in the daemon.
_SITES = {"north": slice(9_000), "south": slice(9_000, 16_000), "west": slice(16_000, None)}


def prepare_members(directory: Path) -> None:
    configs = {}
    for source in sorted(Path(__file__).parent.glob("*.toml")):
        path = directory / source.stem / "config.toml"
        _update_file(path, source.read_bytes())
        configs[source.stem] = read_config(path)
    certificates = {
        name: _ensure_certificate(name, c.role, c.key.parent) for name, c in configs.items()
    }
    table = load_table()
    copies = pd.concat([table] * _COPIES, ignore_index=True).rename_axis("record")
    for name, config in configs.items():
        for other, member in config.members.items():
            _update_file(member.certificate, certificates[other])
        for dataset in config.datasets.values():
            part = _select_part(copies if config.dask else table, name, dataset.columns)
            _update_file(dataset.path, part.to_csv().encode())
        if config.dask:
            _ensure_certificate("cluster", config.role, directory / f"{name}-dask")
    print(f"Ready: {', '.join(configs)}")


def _ensure_certificate(name: str, role: str, directory: Path) -> bytes:
    pair = directory / f"{name}.key", directory / f"{name}.crt"
    if not all(path.exists() and path.stat().st_size for path in pair):
        for path in pair:  # An interrupted run may have left half of it.
            path.unlink(missing_ok=True)
        write_identity(name, role, _DAYS, directory)
    return pair[1].read_bytes()


def _select_part(table: pd.DataFrame, name: str, columns: tuple[str, ...]) -> pd.DataFrame:
    """Return a site's rows, or another party's `columns` in a shuffled row order."""
    if name in _SITES:
        return table.iloc[_SITES[name]]
    return table[list(columns)].sort_values(columns[0], kind="stable")


def _update_file(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)


if __name__ == "__main__":
    prepare_members(Path(sys.argv[1]))
