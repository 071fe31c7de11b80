"""The `foretest` command."""

from __future__ import annotations

import logging
import signal
import sys
from collections.abc import Sequence

from foretest.cli.options import parser

BAD_INPUT, INTERRUPTED = 1, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    options = parser().parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("foretest").setLevel(logging.INFO)
    # A scheduler's request to stop must clean up as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # Here and not at the top, so that --help does not wait for anndata.
        from foretest.cli.commands import run

        run(options)
    except (ImportError, KeyError, OSError, TypeError, ValueError) as error:
        message = str(error.args[0] if isinstance(error, KeyError) else error)
        print(f"foretest: error: {' '.join(message.split())}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("foretest: interrupted", file=sys.stderr)
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
