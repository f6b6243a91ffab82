"""The client's handle on remote daemons, which retain their models and predictions."""

import json
from collections.abc import Collection, Mapping
from itertools import compress
from pathlib import Path

from mpc.disclosure import Disclosure
from mpc.errors import InputError
from mpc.models.inference.estimates import reconstruct_bits
from parties.config import read_config
from parties.job_types import ROW_SPLIT, resolve_job_type
from parties.storage.checksum import dump_with_checksum, pop_and_verify_checksum
from parties.storage.model_file import require_convergence
from parties.storage.store import write_atomically
from parties.transport.key_files import load_peers
from parties.wire import JOB_ID_BYTES
from parties.wire.v1 import party_pb2 as wire
from ssglm.files import translate_write_errors

FORMAT = 2  # Format 1 has no checksum.
_MANIFEST = "model.json"


class DeployedDaemons:
    read_private_log = None  # Only its owner may read a party's log.

    def __init__(self, path: Path) -> None:
        config = read_config(path)
        if config.role != "analyst":
            raise InputError(f"{path} is the file of a {config.role}, not of an analyst")
        self.peers = load_peers(config)

    def close(self) -> None:
        self.peers.close()

    def save_model(
        self, job: wire.Job, replies: Mapping[str, wire.Result], directory: Path
    ) -> None:
        manifest = {"format": FORMAT, "model": job.id.hex(), "parties": list(job.parties)}
        if resolve_job_type(job).split == ROW_SPLIT:
            manifest["split"] = ROW_SPLIT
        elif flagged := _find_flagged_terms(job, replies):
            manifest["flagged"] = flagged
        with translate_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            with write_atomically(directory / _MANIFEST) as temporary_path:
                temporary_path.write_text(dump_with_checksum(manifest), "utf-8")

    def load_model(
        self, directory: Path, parties: Collection[str], to: str, *, allow_unconverged: bool = False
    ) -> tuple[bytes, list[str]]:
        """Return the model's ID and its parties, in role order."""
        path = directory / _MANIFEST
        try:
            with path.open("rb") as file:
                manifest = json.loads(file.read(1 << 16))
            if manifest["format"] not in (1, FORMAT):
                raise InputError(f"{path} has a format that this release does not read")
            has_checksum = manifest["format"] == FORMAT or "checksum" in manifest
            if has_checksum and not pop_and_verify_checksum(manifest):
                raise InputError(f"{path} is damaged: its checksum is missing or does not match")
            model, names = bytes.fromhex(manifest["model"]), manifest["parties"]
            if len(model) != JOB_ID_BYTES or not isinstance(names, list) or not names:
                raise ValueError
            if manifest.get("split") == ROW_SPLIT:
                if to not in names:
                    raise InputError(f"{to} had no part in the fit, so it does not have the model")
                return model, [to]
            if not allow_unconverged:  # A party's own error would name only its own terms.
                require_convergence(manifest.get("flagged", []))
            if missing := [str(party) for party in names if party not in parties]:
                raise InputError(f"the model also needs {', '.join(missing)}")
        except OSError:
            raise InputError(f"{directory} has no {_MANIFEST} of a federation's model") from None
        except ValueError, TypeError, KeyError, RecursionError:
            raise InputError(f"{path} is damaged") from None
        return model, names


def _find_flagged_terms(job: wire.Job, replies: Mapping[str, wire.Result]) -> list[str]:
    """Return the terms that are flagged in any fit of a column-split job."""
    terms = ["Intercept"] * job.fit.intercept
    terms += [c.name for party in job.parties for c in replies[party].columns if not c.aliased]
    disclosure, holders = Disclosure.FLAGGED, (job.parties[0], job.parties[-1])
    first, second = ({disclosure: replies[h].shares[disclosure.wire_name]} for h in holders)
    flags = reconstruct_bits(first, second, disclosure).reshape(-1, len(terms))
    return list(compress(terms, flags.any(axis=0)))
