"""`keys`, `doctor`, `health` and `serve`, with each certificate or configuration error."""

import copy
import datetime
import json
import subprocess

import pytest

from parties.service import serve
from parties.transport import tls
from support.service import (
    COMMAND,
    TIMEOUT_SECONDS,
    Service,
    format_toml,
    run_cli,
    simulate_table,
    split_table,
)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    tables = split_table(simulate_table(), a="y x0", b="x1")
    directory = tmp_path_factory.mktemp("certificates")
    with Service(directory, tables, dealer=False, analysts=("ana", "bob")) as service:
        for name in "ab":
            service.configs[name]["policy"]["analysts"] = ["ana"]
        service.configs["b"] = copy.deepcopy(service.configs["b"])
        yield service.start_daemons()


@pytest.fixture
def write_variant(service):
    """Return a function that writes a member's config with `changes`, keyed by dotted path."""

    def write_config(name, changes):
        config = copy.deepcopy(service.configs[name])
        for key, value in changes.items():
            *tables, last = key.split(".")
            table = config
            for step in tables:
                table = table[step]
            table[last] = value
        path = service.directory / "variant.toml"
        path.write_text(format_toml(config))
        return path

    return write_config


@pytest.fixture
def write_identity(service):
    """Return a function that writes `other.key` and `other.crt`."""

    def write_files(name, role, minutes=600):
        texts = tls.generate_identity(name, role, datetime.timedelta(minutes=minutes))
        for suffix, text in zip(("key", "crt"), texts, strict=True):
            (service.directory / f"other.{suffix}").write_text(text)

    return write_files


def get_failed_checks(capsys, command, config):
    status, report = run_cli(capsys, command, "--config", config)
    findings = [check["finding"] for check in report["checks"] if not check["ok"]]
    assert (status, report["ok"]) == (bool(findings), not findings)
    return "\n".join(findings)


def assert_reported(capsys, config, message):
    """Assert that both `doctor` and a failed job report `message`."""
    assert message in get_failed_checks(capsys, "doctor", config)
    status, error = run_cli(capsys, "fit", "y ~ x1", "--federation", config)
    assert status == 1
    assert message in error


def test_keys_writes_a_private_key_and_never_overwrites_it(capsys, tmp_path):
    arguments = "keys", "../bank", "--role", "party", "--out", tmp_path / "new", "--days", 10
    status, identity_arguments = run_cli(capsys, *arguments)
    key, certificate = (tmp_path / "new" / f"..%2Fbank.{suffix}" for suffix in ("key", "crt"))
    write_identity, secret = tls.parse_identity(certificate.read_text()), key.read_text()
    assert (status, identity_arguments["key"], identity_arguments["fingerprint"]) == (
        0,
        str(key),
        write_identity.fingerprint,
    )
    assert (
        write_identity.name,
        write_identity.role,
        (write_identity.not_after - write_identity.not_before).days,
    ) == (
        "../bank",
        "party",
        10,
    )
    assert key.stat().st_mode & 0o077 == 0
    assert "PRIVATE" not in certificate.read_text()
    assert "exists already" in run_cli(capsys, *arguments)[1]
    assert key.read_text() == secret


@pytest.mark.parametrize(
    ("name", "days"),
    [("", 1), ("x" * 65, 1), ("é" * 64, 1), ("a\n", 1), ("a (dealer)", 1), ("a", 0), ("a", 9999)],
)
def test_keys_refuses_a_bad_name_or_lifetime(capsys, tmp_path, name, days):
    assert (
        run_cli(capsys, "keys", name, "--role", "party", "--out", tmp_path, "--days", days)[0] == 2
    )
    assert not list(tmp_path.iterdir())


def test_doctor_and_health_pass_on_a_valid_deployment(service, capsys):
    for name in ("a", "b", "ana"):
        assert not get_failed_checks(capsys, "doctor", service.write_config(name))
    assert not get_failed_checks(capsys, "health", service.write_config("a"))
    assert "has no daemon" in run_cli(capsys, "health", "--config", service.write_config("ana"))[1]


def test_doctor_reports_an_unlisted_analyst(service, capsys):
    assert "a: its policy does not list bob" in get_failed_checks(
        capsys, "doctor", service.write_config("bob")
    )


def test_unreachable_peer_is_reported(service, capsys, write_variant):
    unused_address = service.reserve_address()
    message = f"b stopped or cannot be reached at {unused_address}"
    assert_reported(capsys, write_variant("ana", {"members.b.address": unused_address}), message)
    assert message in get_failed_checks(
        capsys, "health", write_variant("b", {"listen": unused_address})
    )


def test_peer_with_a_different_key_is_reported(capsys, write_variant, write_identity):
    write_identity("b", "party")
    message = "b shows a certificate signed by another key"
    assert_reported(capsys, write_variant("ana", {"members.b.certificate": "other.crt"}), message)
    renewed = write_variant("b", {"members.b.certificate": "other.crt", "key": "other.key"})
    assert message in get_failed_checks(capsys, "health", renewed)


def test_peer_with_another_members_certificate_is_reported(service, capsys, write_variant):
    address = service.configs["a"]["listen"]
    message = "should be b, but shows a certificate issued"
    assert_reported(
        capsys, write_variant("ana", {"members.b.address": address}), f"{message} to 'a'"
    )
    assert message in get_failed_checks(capsys, "health", write_variant("b", {"listen": address}))


def test_expired_peer_certificate_is_reported(capsys, write_variant, write_identity):
    write_identity("b", "party", minutes=-1)
    config = write_variant("ana", {"members.b.certificate": "other.crt"})
    assert_reported(capsys, config, "the certificate of b expired on")


def test_unlisted_local_certificate_is_reported(capsys, write_variant, write_identity):
    write_identity("ana", "analyst")
    config = write_variant("ana", {"members.ana.certificate": "other.crt", "key": "other.key"})
    assert_reported(capsys, config, "check that it lists the current certificate of ana")


def test_the_tls_library_adds_nothing_to_an_error_or_a_log(service, write_variant, write_identity):
    write_identity("b", "party")
    config = write_variant("ana", {"members.b.certificate": "other.crt"})
    command = [*COMMAND, "datasets", "--federation", config]
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert (process.returncode, len(process.stderr.splitlines())) == (1, 1), process.stderr
    assert all(json.loads(line) for name in "ab" for line in service.read_log(name).splitlines())


@pytest.mark.parametrize("command", ["doctor", "health"])
@pytest.mark.parametrize(
    ("identity_arguments", "changes", "message"),
    [
        (("z", "party"), {"members.b.certificate": "other.crt"}, "issued to the party 'z'"),
        (("b", "dealer"), {"members.b.certificate": "other.crt"}, "issued to the dealer 'b'"),
        (None, {"members.b.certificate": "a.crt"}, "listed for the party 'b', but is issued"),
        (None, {"members.b.certificate": "b.key"}, "b.key is not a PEM certificate"),
        (None, {"members.b.certificate": "absent.crt"}, "cannot read"),
        (None, {"key": "b.key"}, "b.key is not the key of the certificate of a"),
        (None, {"key": "a.crt"}, "a.crt is not an unencrypted PEM key"),
        (
            ("a", "party", -1),
            {"members.a.certificate": "other.crt", "key": "other.key"},
            "the certificate of a expired on",
        ),
    ],
)
def test_invalid_local_key_or_certificate_is_rejected(
    capsys, write_variant, write_identity, command, identity_arguments, changes, message
):
    if identity_arguments:
        write_identity(*identity_arguments)
    status, error = run_cli(capsys, command, "--config", write_variant("a", changes))
    assert status == 2
    assert message in error


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("a", {"lisen": "x"}, "unknown key 'lisen'; the nearest valid one is 'listen'"),
        ("a", {"policy.minrows": 5}, "'policy.minrows'; the nearest valid one is 'min_rows'"),
        ("a", {"limits.row": 5}, "'limits.row'; the nearest valid one is 'rows'"),
        ("a", {"datasets.table.colums": "*"}, "the nearest valid one is 'columns'"),
        ("a", {"members.b.adress": "x"}, "the nearest valid one is 'address'"),
        ("a", {"tls": False}, "unknown key 'tls'"),
        ("a", {"policy.holdout": "no"}, "policy.holdout must be true or false"),
        ("a", {"policy.days": 10**400}, "policy.days must be a whole number"),
        ("a", {"policy.analysts": ["b"]}, "names 'b', which is no analyst"),
        ("a", {"listen": "7100"}, "listen must be a host and a port"),
        ("a", {"members.b.address": "127.0.0.1"}, "members.b.address must be a host and a port"),
        ("a", {"members.b.address": "127.0.0.1:71000"}, "must be a host and a port"),
        ("a", {"datasets": {}}, "a party needs [datasets]"),
        ("ana", {"policy": {"min_rows": 50}}, "an analyst's file has only"),
        ("ana", {}, "only a party or a dealer serves"),
    ],
)
def test_invalid_setting_is_rejected(capsys, write_variant, monkeypatch, name, changes, message):
    monkeypatch.setattr(
        serve, "run_daemon", serve.start_daemon
    )  # Installs no signal or log handlers.
    status, error = run_cli(capsys, "serve", "--config", write_variant(name, changes))
    assert status == 2
    assert message in error


def test_second_daemon_on_the_same_address_fails(service):
    command = [*COMMAND, "serve", "--config", service.write_config("a")]
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert (process.returncode, len(process.stderr.splitlines())) == (2, 1), process.stderr
    assert "cannot listen on" in process.stderr


def test_certificate_mismatch_between_daemons_is_reported(service, capsys, write_identity):
    write_identity("a", "party")
    service.configs["b"]["members"]["a"]["certificate"] = "other.crt"
    service.start_daemons("b")
    findings = get_failed_checks(capsys, "doctor", service.write_config("ana"))
    assert "from a: b is up but refused" in findings
    assert "from b: a shows a certificate signed by another key" in findings
    status, error = run_cli(capsys, "fit", "y ~ x1", "--federation", service.write_config("ana"))
    assert status == 1
    assert "certificate" in error
