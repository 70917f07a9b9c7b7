"""How the commands end: a user's mistake is a message and a status, never a traceback."""

import io
import os
import signal
import sys
import warnings
from collections.abc import Callable

from rabbet_lowering.errors import restoring_interrupts
from rabbet_runtime.errors import Error


def exit_status(program: str, command: Callable[[], int]) -> int:
    """Run `command`, and return what the process should exit with."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's names may have characters that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), restoring_interrupts():
            warnings.showwarning = lambda message, *_: print(
                f"{program}: warning: {message}", file=sys.stderr
            )
            status = command()
        if sys.stdout:  # None, if the command was started without one
            sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has what it wanted, as with `| head`. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Error as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except MemoryError as error:
        message = f"out of memory: {error}"
    print(f"{program}: error: {message}", file=sys.stderr)
    return 1
