"""The `ssglm` command."""

import gc
import io
import json
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from mpc.errors import InputError, SsglmError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. If `arguments` is None, also tune the process."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's log would interleave with ours.
    try:
        if arguments is None:
            _import_commands()
        return _run_cli(arguments)
    except KeyboardInterrupt:
        print("ssglm: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader closed the pipe, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _import_commands() -> None:
    """Import the commands without garbage collection or BLAS threads, to reduce start-up time."""
    if sys.argv[1:2] != ["serve"]:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()
    import_module("ssglm.cli.commands")
    gc.freeze()
    gc.enable()


def _run_cli(arguments: Sequence[str] | None) -> int:
    from ssglm.cli import commands
    from ssglm.cli.arguments import build_parser
    from ssglm.report.summary import escape_unprintable

    if isinstance(sys.stdout, io.TextIOWrapper):  # A level may have a letter that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: (
        f"ssglm: warning: {escape_unprintable(str(message))}\n"
    )
    try:
        options = vars(build_parser().parse_args(arguments))
        as_json = options.pop("json")
        output = commands.run_command(**options)
        print(json.dumps(output.json, allow_nan=False) if as_json else output.text, flush=True)
    except SsglmError as error:
        print(f"ssglm: error: {escape_unprintable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return output.status
