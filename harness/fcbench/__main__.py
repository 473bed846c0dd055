"""`python -m fcbench`."""

from fcbench.cli.app import app

app(prog_name="fcbench")
