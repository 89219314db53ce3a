import json
from decimal import Decimal

import pytest

from keepwarm.cli.common import print_json


@pytest.mark.parametrize("odd", ["é\x9b\u202e", "\udcff", float("inf"), [], {}, 10**30, 1e-9])
def test_json_is_indented_ascii_with_exact_amounts(capsys, odd):
    print_json({"usd": Decimal("1E-9"), "rows": [{"odd": odd}]})
    plain = {"usd": "0.000000001", "rows": [{"odd": odd}]}
    assert capsys.readouterr().out == json.dumps(plain, indent=2) + "\n"
