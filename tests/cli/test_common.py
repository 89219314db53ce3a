import json
import sys
from decimal import Decimal

import pytest

from keepwarm.cli.common import print_json
from keepwarm.errors import install_command


@pytest.mark.parametrize("odd", ["é\x9b\u202e", "\udcff", float("inf"), [], {}, 10**30, 1e-9])
def test_json_is_indented_ascii_with_exact_amounts(capsys, odd):
    print_json({"usd": Decimal("1E-9"), "rows": [{"odd": odd}]})
    plain = {"usd": "0.000000001", "rows": [{"odd": odd}]}
    assert capsys.readouterr().out == json.dumps(plain, indent=2) + "\n"


@pytest.mark.parametrize(
    ("made_by", "start"),
    [
        ("pipx", "pipx inject tool"),
        ("uv", "uv pip install --python {}"),
        ("venv", "{} -m pip install"),
    ],
)
def test_a_missing_extra_goes_into_this_environment(made_by, start, tmp_path, monkeypatch):
    (prefix := tmp_path / "tool").mkdir()
    if made_by == "pipx":
        (prefix / "pipx_metadata.json").touch()
    monkeypatch.setattr(sys, "prefix", str(prefix))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: made_by == "venv" or None)
    assert install_command("redis") == f"{start.format(sys.executable)} 'redis>=6'"
