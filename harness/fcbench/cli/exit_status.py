"""Conversion of errors and interrupts to a message and an exit status, with no traceback."""

import signal
import sys
from collections.abc import Generator
from contextlib import contextmanager

from fcbench.errors import InputError
from fcbench.formatting import replace_control_characters

EXIT_FAILURE = 1
EXIT_INVALID_INPUT = 2
EXIT_REGRESSION = 3
EXIT_INTERRUPTED = 130
INTERRUPT_RETRY_SECONDS = 1


@contextmanager
def exit_on_error(interrupt_status: int = EXIT_INTERRUPTED) -> Generator[None]:
    try:
        with _repeat_interrupts():
            yield
    except InputError as error:
        print(replace_control_characters(f"Error: {error}"), file=sys.stderr)
        sys.exit(EXIT_INVALID_INPUT)
    except BrokenPipeError:  # A reader such as `head` closed the pipe. Typer exits silently.
        raise
    except OSError as error:
        message = f"Error: {error}\nFinished work is kept; fix the error and run again."
        print(replace_control_characters(message), file=sys.stderr)
        sys.exit(EXIT_FAILURE)
    except KeyboardInterrupt:
        if interrupt_status:
            print("Stopped. Finished work is kept; run again to resume.", file=sys.stderr)
        sys.exit(interrupt_status)


@contextmanager
def _repeat_interrupts() -> Generator[None]:
    """Raise `KeyboardInterrupt` periodically after a signal, since a library can swallow it."""

    def handle_stop_signal(*_: object) -> None:
        signal.setitimer(signal.ITIMER_REAL, INTERRUPT_RETRY_SECONDS, INTERRUPT_RETRY_SECONDS)
        raise KeyboardInterrupt

    def handle_alarm(*_: object) -> None:
        if sys.exception() is None:
            raise KeyboardInterrupt

    # Containers and batch schedulers send SIGTERM, which is handled like Ctrl-C.
    handlers = {
        signal.SIGINT: handle_stop_signal,
        signal.SIGTERM: handle_stop_signal,
        signal.SIGALRM: handle_alarm,
    }
    previous_handlers = {
        number: signal.signal(number, handler) for number, handler in handlers.items()
    }
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
