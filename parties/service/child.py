"""A daemon that exits with its parent process: `python -m parties.service.child`.

It reads its configuration as one JSON line from stdin, so no key is written to disk. It prints its
port, reads its peers' addresses, prints "ready", and serves until stdin closes. It then removes the
scratch directory that contains its store, in case the parent was killed.
"""

import json
import logging
import os
import shutil
import sys
from pathlib import Path

from mpc.validation import convert
from parties.jobs.tasks import preload_tasks
from parties.member import MemberContext
from parties.read_options import ReadOptions
from parties.service.daemon import Daemon
from parties.storage.store import JobStore
from parties.transport.tls import Credentials


class _ParentLogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        private = getattr(record, "private", "")
        return json.dumps({"log": super().format(record), "private": private})


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_ParentLogFormatter())
    logging.getLogger("ssglm").addHandler(handler)
    config = json.loads(sys.stdin.readline())
    del config["credentials"]["timeouts"]  # JSON made them a dict; local mode uses the defaults.
    credentials, datasets = Credentials(**config["credentials"]), {}
    preload_tasks(has_tables=config["path"] is not None)
    if config["path"] is not None:
        from parties.tables.dataset import Dataset

        options = convert(config["options"], ReadOptions)
        datasets["table"] = Dataset("table", Path(config["path"]), config["id"], options=options)
    store = JobStore(Path(config["store"]))
    daemon = Daemon(credentials, MemberContext(credentials.name, store, datasets))
    print(daemon.start_server("127.0.0.1:0"), flush=True)
    daemon.set_peer_addresses(json.loads(sys.stdin.readline()))
    print("ready", flush=True)
    sys.stdin.read()
    shutil.rmtree(store.directory.parent, ignore_errors=True)
    os._exit(0)  # A job may be in the middle of a long kernel, and there is nothing to save.


if __name__ == "__main__":
    main()
