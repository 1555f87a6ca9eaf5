"""The `gq` command. Each command imports what it needs when it runs, to keep start-up short."""

import io
import logging
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import gq
from gq.cli import checks, models, reports

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    models.quantize,
    models.run,
    reports.inspect,
    reports.compare,
    models.export,
    reports.bench,
    checks.selftest,
    checks.demo,
):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"gq {gq.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print gq's version.")
    ] = False,
) -> None:
    """Turn a float model into an int8 one, and run it on a GPU or the CPU with the same bits."""


class _Notices(logging.Handler):
    """Prints each message once, to what is then standard error: a progress bar redirects it."""

    def __init__(self) -> None:
        super().__init__()
        self._told: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        # The commands print the quantizer's findings themselves.
        is_finding = record.levelno == logging.INFO and record.name == "gq.quantization"
        if message not in self._told and not is_finding:
            self._told.add(message)
            _tell(message)


def _tell(message: str) -> None:
    from gq.reports.page import printable

    print("gq:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def run_command(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit. A user's mistake becomes one message and the status 1."""
    try:
        app(arguments, prog_name="gq")
    except (gq.Error, OSError) as error:  # the latter such as a full disk under standard output
        _tell(f"error: {error}")
        sys.exit(1)
    except MemoryError:
        _tell("error: out of memory; use a smaller batch or smaller inputs")
        sys.exit(1)


def main() -> None:
    """The program: `run_command`, in a process that is set up for it."""
    log = logging.getLogger("gq")
    log.setLevel(logging.INFO)
    log.addHandler(_Notices())
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    # Unwinding removes scratch files, which the default action would leave behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    run_command()
