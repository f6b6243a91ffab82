"""Runs a compose file's services with no container engine, in Linux namespaces of its own.

This checkout and this Python stand in for the image; the Dockerfile gives its user, environment and
entry point. Each container has its own network stack and processes, and a root that holds only the
programs and its own mounts. All of it lies inside namespaces that end with the `Engine`.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest
import yaml

from support.paths import ROOT

TIMEOUT_SECONDS = 600  # Only a hung process reaches it.

_PATH = f"{sysconfig.get_path('scripts')}:/usr/sbin:/usr/bin:/sbin:/bin"
_UNSHARE = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child"]
_SWITCH = "mount -t tmpfs none /run; ip link add switch up type bridge"
_PROGRAMS = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache"]
_PROGRAMS += [sys.base_prefix, sys.prefix, *(ROOT / name for name in ("mpc", "parties", "ssglm"))]
# Any other key is refused, so that the files cannot come to rely on one unnoticed.
_APPLIED = {"command", "depends_on", "entrypoint", "healthcheck", "network_mode", "profiles"}
_APPLIED |= {"build", "read_only", "secrets", "tmpfs", "user", "volumes", "working_dir"}
_REQUIRED = {"cap_drop": ["ALL"], "security_opt": ["no-new-privileges:true"]}
_IGNORED = {"image", "init", "logging", "ports", "pull_policy", "restart", "ulimits"}


def find_skip_reason():
    """Return the reason why containers cannot run here, or "" if they can."""
    for program in ("unshare", "nsenter", "setpriv", "pivot_root", "mount", "ip"):
        if not shutil.which(program, path=_PATH):
            return f"needs the Linux program {program}"
    script = f"{_SWITCH}; ip link add type veth; {shlex.join(_build_user_command('1:1'))} true"
    probe = _run_command([*_UNSHARE, "--mount-proc", "sh", "-ec", script])
    return f"namespaces are not permitted: {probe.stderr.strip()}" if probe.returncode else ""


def skip_or_fail(reason):
    """Skip if `reason` is set, or fail if SSGLM_TEST_DEPLOY=required, as in CI."""
    if reason:
        (pytest.fail if os.environ.get("SSGLM_TEST_DEPLOY") == "required" else pytest.skip)(reason)


@dataclass
class Image:
    """The settings of one Dockerfile stage."""

    user: str = "0:0"
    entrypoint: list = field(default_factory=list)
    environment: dict = field(default_factory=dict)
    copies: dict = field(default_factory=dict)  # Maps an image path to its source.
    owners: dict = field(default_factory=dict)  # Maps a created directory to its UID.

    @classmethod
    def read_dockerfile(cls, target="runtime"):
        stages = {}
        for line in (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", " ").splitlines():
            match shlex.split(line, comments=True):
                case ["FROM", parent, "AS", name]:
                    stage = stages[name] = list(stages.get(parent, []))
                case tokens if stages:
                    stage.append((tokens, line))
        image = cls()
        for tokens, line in stages[target]:
            match tokens:
                case ["USER", user]:
                    image.user = user
                case ["ENTRYPOINT", *_]:
                    image.entrypoint = json.loads(line.removeprefix("ENTRYPOINT"))
                case ["ENV", *pairs]:
                    image.environment |= dict(pair.split("=", 1) for pair in pairs)
                case ["COPY", *_, source, path] if "--from" not in line:
                    image.copies[path] = ROOT / source
                case ["RUN", "install", "-d", "-o", owner, "-g", _, "-m", _, *directories]:
                    image.owners |= dict.fromkeys(directories, owner)
        return image


class Engine:
    """A network bridge and its containers. `hosts` are the names that they can resolve."""

    def __init__(self, directory, hosts):
        self.directory, self._processes, self._attached_hosts = directory, [], set()
        self._numbers = {host: number for number, host in enumerate(hosts, 1)}
        lines = [f"10.0.0.{number} {host}\n" for host, number in self._numbers.items()]
        (directory / "hosts").write_text("".join(lines))
        (directory / "root").mkdir()
        # When `cat` reads the end of its input, the kernel ends every process in here.
        self._namespace_process = subprocess.Popen(
            [*_UNSHARE, "sh", "-ec", f"{_SWITCH}; echo ready; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": _PATH},
        )
        assert self._namespace_process.stdout.readline()
        (first,) = psutil.Process(self._namespace_process.pid).children()
        self.nsenter_command = _build_nsenter_command(first.pid, "--user", "--preserve-credentials")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._namespace_process.stdin.close()
        self._namespace_process.stdout.close()
        for process in [*self._processes, self._namespace_process]:
            process.wait(TIMEOUT_SECONDS)

    def run_shell(self, script):
        process = _run_command([*self.nsenter_command, "sh", "-ec", script])
        assert process.returncode == 0, process.stderr

    def set_link_state(self, host, state):
        """Set the state of `host`'s network interface to `up` or `down`."""
        self.run_shell(f"ip link set port{self._numbers[host]} {state}")

    def spawn_container(self, host, script, environment, **streams):
        """Run a script as the first process of a container. With no host, it has no network."""
        if host and host not in self._attached_hosts:
            self._attached_hosts.add(host)
            number = self._numbers[host]
            self.run_shell(
                f"ip netns add {host}; ip -n {host} link set lo up;"
                f"ip link add port{number} up master switch type veth peer name eth0 netns {host};"
                f"ip -n {host} address add 10.0.0.{number}/24 dev eth0;"
                f"ip -n {host} link set eth0 up"
            )
        network = ["nsenter", f"--net=/run/netns/{host}"] if host else ["unshare", "--net"]
        unshare_command = ["unshare", "--mount", "--pid", "--fork", "sh", "-ec", script]
        command = [*self.nsenter_command, *network, *unshare_command]
        self._processes.append(
            subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, **streams)
        )
        return self._processes[-1]


class Project:
    """A compose file. With `host`, all of its services are on that one host name."""

    def __init__(self, engine, path, host=None):
        self.engine, self.directory, self.host, self.containers = engine, path.parent, host, {}
        self.file = read_compose(path)

    def start_service(self, name, *arguments, extra_arguments=()):
        """Mirror `docker compose run`: `arguments` replace the command; `extra_arguments` extend
        it.
        """
        for dependency, requirement in self.file["services"][name].get("depends_on", {}).items():
            if requirement["condition"] == "service_healthy":
                self.ensure_healthy(dependency)
            elif requirement["condition"] == "service_started":
                self.ensure_started(dependency)
            else:
                self.ensure_started(dependency).wait_for_output()
        self.containers[name] = Container(self, name, arguments, extra_arguments)
        return self.containers[name]

    def ensure_started(self, name):
        return self.containers.get(name) or self.start_service(name)

    def ensure_healthy(self, name):
        """Start a daemon unless it is running, and wait until it is healthy."""
        if name not in self.containers or self.containers[name].process.poll() is not None:
            self.start_service(name)
        self.containers[name].wait_until_healthy()
        return self.containers[name]

    def get_volume_path(self, name):
        assert name in self.file["volumes"]
        path = self.engine.directory / "volumes" / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def iterate_mounts(self, name):
        """Yield the source, target and mode of each volume and secret of service `name`."""
        service = self.file["services"][name]
        for mount in service.get("volumes", []):
            if isinstance(mount, str):
                volume, target, mode = [*mount.split(":"), "rw"][:3]
                yield self.get_volume_path(volume), target, mode
            else:
                mode = "ro" if mount.get("read_only") else "rw"
                yield self.directory / mount["source"], mount["target"], mode
        for secret in service.get("secrets", []):
            yield (
                self.directory / self.file["secrets"][secret]["file"],
                f"/run/secrets/{secret}",
                "ro",
            )


class Container:
    def __init__(self, project, name, arguments, extra_arguments):
        service = self._service = project.file["services"][name]
        assert service.keys() <= _APPLIED | _IGNORED | _REQUIRED.keys()
        assert service.items() >= _REQUIRED.items()
        engine = self._engine = project.engine
        self._healthy = False
        image = Image.read_dockerfile(service.get("build", {}).get("target", "runtime"))
        self._environment = image.environment | {"PATH": _PATH, "PYTHONPATH": str(ROOT)}
        self._user = _build_user_command(
            service.get("user", image.user), service.get("working_dir", "/")
        )

        mounts = [(Path(path), path, "ro") for path in _PROGRAMS if os.path.exists(path)]
        mounts += [(Path("/dev", name), f"/dev/{name}", "rw") for name in ("null", "urandom")]
        mounts += [(source, path, "ro") for path, source in image.copies.items()]
        mounts += [(engine.directory / "hosts", "/etc/hosts", "ro"), *project.iterate_mounts(name)]
        command = [*service.get("entrypoint", image.entrypoint)]
        command += [*(arguments or service.get("command", [])), *extra_arguments]
        steps = [
            *_generate_root_commands(engine.directory / "root", service, mounts),
            ["exec", *self._user, *command],
        ]

        logs = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=engine.directory))
        self._out, self._err = logs / "out", logs / "err"
        host = None if service.get("network_mode") == "none" else project.host or name
        with self._out.open("w") as out, self._err.open("w") as err:
            script = "\n".join(map(shlex.join, steps))
            self.process = engine.spawn_container(
                host, script, self._environment, stdout=out, stderr=err
            )

    def read_log(self):
        return self._err.read_text()

    def wait_for_output(self):
        """Wait for exit status 0, and return stdout."""
        assert self.process.wait(TIMEOUT_SECONDS) == 0, self._out.read_text() + self.read_log()
        return self._out.read_text()

    def get_init_process(self):
        """Return the container's PID 1, which is below `nsenter` and `unshare`."""
        (unshare,) = psutil.Process(self.process.pid).children()
        (first,) = unshare.children()
        return first

    def execute_command(self, *command):
        """Run `command` in the container, as `docker compose exec` does."""
        nsenter_command = [
            *self._engine.nsenter_command,
            *_build_nsenter_command(self.get_init_process().pid),
        ]
        return _run_command([*nsenter_command, *self._user, *command], self._environment)

    def wait_until_healthy(self):
        """Poll the health check once the daemon has logged a line; each check starts Python."""
        kind, *command = self._service["healthcheck"]["test"]
        assert kind == "CMD"
        deadline, check = time.monotonic() + TIMEOUT_SECONDS, None
        while not self._healthy:
            assert self.process.poll() is None, self.read_log()
            assert time.monotonic() < deadline, check
            time.sleep(0.05)
            if self.read_log():
                check = self.execute_command(*command)
                self._healthy = not check.returncode

    def stop_container(self):
        """Send SIGTERM, as `docker compose stop` does, and return the exit status."""
        self.get_init_process().terminate()
        return self.process.wait(TIMEOUT_SECONDS)


def read_compose(path):
    """Parse `path`, substituting `${NAME:-default}` and `${NAME:?message}` from its .env file."""
    variables = dict(re.findall(r"^(\w+)=(.*)", (path.parent / ".env").read_text(), re.MULTILINE))

    def substitute_variable(match):
        name, operator, default = match.groups()
        return variables[name] if operator == "?" else variables.get(name, default)

    return yaml.safe_load(re.sub(r"\$\{(\w+):([-?])(.*?)\}", substitute_variable, path.read_text()))


def _generate_root_commands(root, service, mounts):
    """Yield the commands that switch to a root containing only `mounts`, /proc and tmpfs."""
    yield ["mount", "-t", "tmpfs", "none", str(root)]
    yield ["cd", str(root)]
    for kind, path in [("proc", "/proc"), *(("tmpfs", path) for path in service.get("tmpfs", []))]:
        yield ["mkdir", "-p", f".{path}"]
        yield ["mount", "-t", kind, "none", f".{path}"]
    for source, path, mode in mounts:
        assert source.exists(), source
        yield ["mkdir", "-p", f".{path if source.is_dir() else os.path.dirname(path)}"]
        if not source.is_dir():
            yield ["touch", f".{path}"]
        yield ["mount", "--rbind", str(source), f".{path}"]
        if mode == "ro":
            yield ["mount", "-o", "remount,bind,ro", f"{root}{path}"]
    yield ["mkdir", "old"]
    yield ["pivot_root", ".", "old"]
    yield ["umount", "--lazy", "/old"]
    yield ["rmdir", "/old"]
    if service.get("read_only"):
        yield ["mount", "-o", "remount,bind,ro", "/"]


def _build_user_command(user, directory="/"):
    """Return a command prefix that runs as `user`; a non-root user has no capabilities."""
    uid, gid = user.split(":")
    mapped = ["unshare", f"--map-user={uid}", f"--map-group={gid}", f"--wd={directory}"]
    return [*mapped, "setpriv", "--no-new-privs"]


def _build_nsenter_command(pid, *options):
    return ["nsenter", f"--target={pid}", "--net", "--mount", "--pid", *options]


def _run_command(command, environment=None):
    return subprocess.run(
        command,
        env=environment or {"PATH": _PATH},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
