"""Each command gives the same answer on PostgreSQL as on SQLite."""

import json
import random

from keepwarm.accounting.miss import Cause, Miss
from keepwarm.formats.reply import Usage
from keepwarm.ledger.location import locate
from keepwarm.runtime.folders import data_dir
from tests.cli.test_import import turn
from tests.ledger.records import NOON, record, store

READINGS = [
    *(["report", "--by", by] for by in ("day", "model", "tenant", "session")),
    ["report", "--by", "session", "--limit", "2"],
    ["report", "--since", "2026-11-30T17:20", "--tenant", "Zed"],
    ["explain"],
    ["explain", "--session", "s1"],
    ["replay"],
]


def traffic():
    chance = random.Random(7)
    for number in range(120):
        read, written = chance.randrange(9000), chance.randrange(1, 5000)
        cause = chance.choice([None, Cause.EXPIRED, Cause.SYSTEM_CHANGED])
        yield record(
            id=f"call{number}",
            at=NOON - 31 * 86_400 + number * 400.5,
            kind=chance.choice(["call", "call", "call", "ping"]),
            session=f"s{number % 5}",
            conversation=f"c{number % 5}",
            tenant=chance.choice([None, "acme", "Zed", "é"]),
            model=chance.choice(["claude-sonnet-4-6", "claude-haiku-4-5"]),
            usage=Usage(uncached=7, cache_read=read, cache_write_by_ttl={"5m": written}, output=9),
            miss=cause and Miss(cause=cause, path="system[0]", lost_tokens=written),
            wrote={f"e{number}": written},
            reused=(f"e{number - 1}",) * (number % 2),
        )


def test_import_report_explain_and_replay_agree(command, postgres, monkeypatch, tmp_path):
    def answer(*arguments):
        code, out, errors = command(*arguments, "--json")
        assert (code, errors) == (0, "")
        return json.loads(out)

    def imported(output):
        lines = turn("a", 0, 0, 5000) + turn("b", 900, 0, 5200, output)
        (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return answer("import", tmp_path / "log.jsonl")

    def answers(setting):
        monkeypatch.setenv("KEEPWARM_LEDGER", setting)
        empty = answer("report"), answer("explain")
        store(locate(setting, data_dir()), *traffic())
        imports = imported(1), imported(70)
        assert [(each["added"], each["updated"]) for each in imports] == [(2, 0), (0, 1)]
        read = [answer(*arguments) for arguments in READINGS]
        assert read[0]["calls"] + read[0]["pings"] == 122
        return empty, imports, read, command("report")

    assert answers(postgres.url) == answers("ledger.db")
