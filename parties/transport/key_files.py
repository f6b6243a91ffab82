"""Reads and writes a deployed member's private key and certificate files."""

import datetime
import os
from pathlib import Path
from urllib.parse import quote

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from mpc.errors import InputError
from parties.config import Config, check_names
from parties.transport.peers import PeerConnections
from parties.transport.tls import Credentials, generate_identity, parse_identity


def write_identity(name: str, role: str, days: int, directory: Path) -> tuple[Path, Path]:
    """Write the private NAME.key and the public NAME.crt in `directory`. Never overwrite a file."""
    check_names([name])
    if not 0 < days <= 3660:
        raise InputError(f"the certificate's lifetime must be 1 to 3,660 days, not {days}")
    key, certificate = (directory / f"{quote(name, safe='')}.{suffix}" for suffix in ("key", "crt"))
    if existing := [path for path in (key, certificate) if os.path.lexists(path)]:
        raise InputError(f"{existing[0]} exists already; move or delete it to create a new one")
    pems = generate_identity(name, role, datetime.timedelta(days))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for path, pem, mode in zip((key, certificate), pems, (0o600, 0o644), strict=True):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
                file.write(pem)
    except OSError as error:
        raise InputError(f"cannot write in {directory}: {error.strerror}") from None
    return key, certificate


def load_peers(config: Config) -> PeerConnections:
    """Load the credentials. Each certificate's subject must match its name and role in `config`."""
    certificates = {}
    for name, member in config.members.items():
        try:
            parsed = x509.load_pem_x509_certificate(_read_pem(member.certificate))
        except ValueError:
            raise InputError(f"{member.certificate} is not a PEM certificate") from None
        certificates[name] = parsed.public_bytes(Encoding.PEM).decode()
        identity = parse_identity(certificates[name])
        if (identity.name, identity.role) != (name, member.role):
            raise InputError(
                f"{member.certificate} is listed for the {member.role} {name!r},"
                f" but is issued to the {identity.role or 'non-member'} {identity.name!r}"
            )
    key, local_certificate = _read_pem(config.key), certificates[config.name]
    try:
        public_key = load_pem_private_key(key, None).public_key()
    except ValueError, TypeError, UnsupportedAlgorithm:
        raise InputError(f"{config.key} is not an unencrypted PEM key") from None
    if public_key != x509.load_pem_x509_certificate(local_certificate.encode()).public_key():
        raise InputError(f"{config.key} is not the key of the certificate of {config.name}")
    if validity_error := parse_identity(local_certificate).get_validity_error():
        raise InputError(f"the certificate of {config.name} {validity_error}")
    addresses = {name: m.address for name, m in config.members.items() if m.role != "analyst"}
    pem = key.decode(errors="ignore")
    return PeerConnections(Credentials(config.name, pem, certificates, config.timeouts), addresses)


def _read_pem(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(1 << 16)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
