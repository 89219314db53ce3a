import sys

import pytest

from keepwarm.cli import main


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `keepwarm` in an 80-column terminal, and gives its exit code, output and errors."""
    monkeypatch.setenv("COLUMNS", "80")

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["keepwarm", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run
