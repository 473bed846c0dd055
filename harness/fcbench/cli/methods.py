"""`fcbench methods` and `fcbench verify`."""

import hashlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from fcbench.cache import read_or_compute
from fcbench.cli.exit_status import EXIT_FAILURE
from fcbench.console import PlainConsole, build_table
from fcbench.processes import SERVICE_FORK_SERVER


def show_catalogue(name: str | None, plugins: Sequence[Path], services: Sequence[str]) -> None:
    """Print the preset or stage `name`, or list all of them if `name` is None."""

    def encode_blocks() -> bytes:
        SERVICE_FORK_SERVER.start()
        from fcbench.cli.catalogue import describe_catalogue  # Slow to import.

        return json.dumps(list(describe_catalogue(name, plugins, services))).encode()

    is_builtin = not (plugins or services or os.getenv("FCBENCH_SERVICES"))
    cache_name = f"methods-{hashlib.sha256(ascii(name).encode()).hexdigest()[:16]}.json"
    content = read_or_compute(cache_name, encode_blocks) if is_builtin else encode_blocks()
    console = PlainConsole()
    for block in json.loads(content):
        if "rows" in block:
            console.print(build_table(**block))
        else:
            console.print(block["text"], style=block.get("style"))


def verify_method(method: str, plugins: Sequence[Path], services: Sequence[str]) -> None:
    """Print the outcome of each check of `method`, and exit with `EXIT_FAILURE` if one fails."""
    SERVICE_FORK_SERVER.start()
    from fcbench.verification import FLOAT32_TOLERANCE, verify_methods  # Slow to import.

    checks = verify_methods(
        [method], batch_tolerance=FLOAT32_TOLERANCE, plugins=list(plugins), services=list(services)
    )
    console = PlainConsole()
    for check in sorted(checks, key=lambda check: check.method):
        status = Text("FAILED", "red") if check.problem else Text("ok    ", "green")
        console.print(status, f"{check.method}, for {check.target}: {check.name}")
        if check.problem:
            console.print(f"       {check.problem}")
    if failure_count := sum(bool(check.problem) for check in checks):
        console.print(f"{failure_count} of {len(checks)} checks failed.")
        sys.exit(EXIT_FAILURE)
    console.print("All checks passed.")
