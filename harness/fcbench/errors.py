"""The error that reports invalid user input, and tools to annotate and collect it."""

import os
import warnings
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

MAX_THREAD_COUNT = min(8, os.cpu_count() or 1)


class InputError(ValueError):
    """An invalid study or dataset. The message names the file, the key and the fix."""


@contextmanager
def prefix_errors(location: str) -> Generator[None]:
    """Prefix the message of any `InputError` raised in this block with `location`, if any."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}" if location else str(error)) from None


@contextmanager
def convert_errors(template: str = "{}", kind: type[Exception] = ValueError) -> Generator[None]:
    """Raise an `InputError` for a `kind` of error, whose message is inserted into `template`."""
    try:
        yield
    except kind as error:
        raise InputError(template.format(error)) from None


class ErrorCollector:
    """Collects `InputError` messages, so that all invalid files are reported at once."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def map[Key, Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Mapping[Key, Item],
        thread_count: int = MAX_THREAD_COUNT,
    ) -> dict[Key, Result]:
        """Apply `function` to `items` in threads, and return the results that raised no error."""

        def call_and_catch(item: Item) -> Result | InputError:
            try:
                return function(item)
            except InputError as error:
                return InputError(str(error))  # Drop the traceback, which references arrays.

        pool = ThreadPoolExecutor(thread_count)
        try:
            # Warning filters are global, so the threads cannot each set and restore them.
            with warnings.catch_warnings(action="ignore"):
                outcomes = dict(zip(items, pool.map(call_and_catch, items.values()), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
        self.messages += [
            str(outcome) for outcome in outcomes.values() if isinstance(outcome, InputError)
        ]
        return {
            key: outcome for key, outcome in outcomes.items() if not isinstance(outcome, InputError)
        }

    def raise_if_any(self) -> None:
        """Raise one `InputError` with the distinct messages, if there are any."""
        messages = list(dict.fromkeys(self.messages))
        if len(messages) > 1:
            raise InputError("\n  ".join([f"{len(messages)} problems:", *messages]))
        if messages:
            raise InputError(messages[0])
