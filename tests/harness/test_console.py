import pytest

from fcbench.cli.exit_status import exit_on_error
from fcbench.cli.run import _print_truncated
from fcbench.console import PlainConsole
from fcbench.errors import InputError


@pytest.mark.parametrize("stderr", [False, True])
def test_plain_console_prints_text_literally(capsys, stderr):
    PlainConsole(stderr=stderr).print("[b]site:x:1\x1b[2J", "first\nsecond")
    assert capsys.readouterr()[stderr] == "[b]site:x:1 [2J first\nsecond\n"


def test_exit_on_error_removes_control_characters(capsys):
    with pytest.raises(SystemExit, match="2"), exit_on_error():
        raise InputError("unknown ID \x1b[2J")
    assert capsys.readouterr().err == "Error: unknown ID  [2J\n"


@pytest.mark.parametrize(("row_count", "is_truncated"), [(2, False), (3, True)])
def test_print_truncated_names_the_full_table(capsys, row_count, is_truncated):
    rows = ([f"row{index}"] for index in range(row_count))
    _print_truncated(PlainConsole(), "audit", "Audit", ["method"], rows, max_count=2)
    output = capsys.readouterr().out
    assert output.count("row") == 2
    assert ("audit.csv has all 3." in output) == is_truncated
