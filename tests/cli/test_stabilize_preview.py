"""`keepwarm stabilize`."""

import json
import os
import subprocess
import sys

from click.testing import CliRunner

from keepwarm.cli import app
from tests.support.calls import claude, text, user


def test_it_shows_each_edit_as_plain_text(tmp_path):
    log = tmp_path / "log.jsonl"
    rows = [claude(system=f"Current time: 10:0{n}\x1b[2J\n{text(2000)}") for n in range(2)]
    log.write_text("\r\n".join(map(json.dumps, [*rows, claude()])), encoding="utf-8-sig")

    shown = CliRunner().invoke(app, ["stabilize", str(log)]).output
    assert 'system: "Current time: 10:01\\x1b[2J" moves to a block at the end' in shown
    assert "would edit 2 of 3 requests" in shown

    found = json.loads(
        CliRunner().invoke(app, ["stabilize", str(log), "--json", "--bodies"]).output
    )
    assert [change["line"] for change in found["changes"]] == [1, 2]
    assert found["changes"][0]["body"]["system"][0]["text"] == text(2000)


def test_each_command_says_what_the_split_alone_would_save(tmp_path):
    log = tmp_path / "log.jsonl"
    rows = [
        claude(user(f"{text(4000, f'report {n // 8}')}\nQuestion: why {n}?"), system="Be brief.")
        for n in range(24)
    ]
    log.write_text("\n".join(map(json.dumps, rows)))

    def shown(*arguments):
        return CliRunner().invoke(app, [*arguments, str(log)]).output

    assert "messages[0].content is split at character 16,001" in shown("stabilize", "--split")
    costs = json.loads(shown("stabilize", "--json"))["simulated_cost"]
    assert costs["stabilized"] < 0.35 < 1 < costs["without"]
    for command in "explain", "replay":
        assert "keepwarm config set stabilize split" in shown(command)
    assert float(json.loads(shown("explain", "--json"))["recommendation"]["saves_usd"]) > 0.15


def test_the_split_alone_moves_no_line(tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_text(json.dumps(claude(system=f"Current time: 10:15\n{text(2000)}")))
    assert "edit 0 of 1" in CliRunner().invoke(app, ["stabilize", "--split", str(log)]).output


def test_explain_does_not_offer_stabilize_for_a_clock_that_it_leaves(tmp_path):
    log = tmp_path / "log.jsonl"
    rows = [claude(system=f"# Notes of 10:0{n}\n{text(2000)}") for n in range(3)]
    log.write_text("\n".join(map(json.dumps, rows)))
    found = json.loads(CliRunner().invoke(app, ["explain", str(log), "--json"]).output)
    assert "stabilize" not in found["recommendation"]["settings"]
    assert [p["fix"] for p in found["problems"]] == ["Move the clock to the newest message."]


def test_text_that_the_locale_cannot_encode_is_spelled_out(tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_text(json.dumps(claude(system=f"Current time: 10:15 in Köln\n{text(2000)}")))
    shown = subprocess.check_output(
        [sys.executable, "-m", "keepwarm", "stabilize", log],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        timeout=60,
    )
    assert rb"K\xf6ln" in shown
