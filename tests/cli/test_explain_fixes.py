"""A fix by hand follows the dollars, and never raises the bill."""

import json
from decimal import Decimal

import pytest

from benchmarks import workloads
from keepwarm import Settings
from keepwarm.accounting.miss import Cause
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.rows import to_row
from keepwarm.misses.fixes import TOO_LONG, UNMARKABLE
from keepwarm.misses.loss import input_cost
from keepwarm.misses.problems import Part, typical
from keepwarm.simulator.requests import home_url
from keepwarm.tools.explain import agents
from keepwarm.tools.replay.play import play
from keepwarm.tools.replay.traffic import TextRequest, Traffic
from tests.cli.test_explain import MODEL, RULES, chat, explained, home, save
from tests.cli.test_import import turn

MAIN, SUB_AGENTS = "CLAUDE_CODE_PROMPT_CACHE_TTL", "CLAUDE_CODE_SUBAGENT_PROMPT_CACHE_TTL"
PLAIN = Decimal("3e-6")  # a token of MODEL's
SIZE = 100_000


def imported(command, tmp_path, *turns):
    log = save(tmp_path / "session.jsonl", *(row for rows in turns for row in rows))
    assert command("import", log)[0] == 0
    return explained(command)


def rewrites(*times, **more):
    return [turn(f"{more}{at}", at, 0, SIZE, **more) for at in times]


def said(command, *args):
    return " ".join(command("explain", *args)[1].split())


def stored(records):
    home().mkdir(exist_ok=True)
    Ledger.at(home() / "ledger.db").insert(list(map(to_row, records)), pytest.fail)


def test_an_agent_is_told_its_own_lifetime_though_the_last_pause_was_longer(command, tmp_path):
    [problem] = imported(command, tmp_path, *rewrites(0, 400, 800, 1200, 9000))["problems"]
    assert problem["environment"] == {MAIN: "1h"}
    assert problem["gap"] < 3600
    # Three writes become reads, and the other two cost 2 and not 1.25.
    right = SIZE * PLAIN * (3 * Decimal("1.15") - 2 * Decimal("0.75"))
    assert Decimal(problem["saves_usd"]) == pytest.approx(right, rel=Decimal("0.001"))
    assert "at API prices" in said(command)
    assert "Estimated saving: $0.58" in said(command)


def test_a_lifetime_whose_premium_is_more_than_it_saves_is_not_advised(command, tmp_path):
    [problem] = imported(command, tmp_path, *rewrites(0, 400, 9000, 20_000))["problems"]
    assert (problem["environment"], problem["saves_usd"]) == ({}, None)
    assert "would cost more" in problem["fix"]


def test_a_lifetime_saves_nothing_of_a_history_that_was_cut_in_the_pause(command, tmp_path):
    opening, grown = turn("a", 0, 0, 2000), turn("b", 9, 2000, SIZE)
    [problem] = imported(command, tmp_path, opening, grown, turn("c", 400, 0, 90_000))["problems"]
    assert (problem["cause"], problem["environment"], problem["saves_usd"]) == ("expired", {}, None)


def test_a_lifetime_that_barely_pays_is_not_advised(command, tmp_path):
    more = turn("more", 409, SIZE, SIZE // 2)  # 1.15 is saved, for a premium of 1.125
    [problem] = imported(command, tmp_path, *rewrites(0, 400), more)["problems"]
    assert (problem["environment"], problem["saves_usd"]) == ({}, None)


def test_sub_agents_have_a_variable_of_their_own(command, tmp_path):
    theirs = rewrites(10, 410, 810, agentId="a1", isSidechain=True)
    [problem] = imported(command, tmp_path, *rewrites(0, 9000), *theirs)["problems"]
    assert problem["environment"] == {SUB_AGENTS: "1h"}


def test_an_agents_latest_calls_stand_for_all(command, tmp_path, monkeypatch):
    monkeypatch.setattr(agents, "LATEST_CALLS", 5)
    [problem] = imported(command, tmp_path, *rewrites(*range(0, 8000, 400)))["problems"]
    assert 0.9 < Decimal(problem["saves_usd"]) / Decimal(problem["lost_usd"]) <= 1


def test_causes_sum_to_the_loss_and_compaction_is_outside_it(command):
    traffic, records = workloads.traffic_of(workloads.one_shots(6, workloads.DAY), MODEL)[0], []
    play(traffic, Settings(), keep=records.append)
    records[1].miss.cause, records[2].miss.cause = Cause.COMPACTION, Cause.UNEXPLAINED
    stored(records)
    result, lost = explained(command), sum(record.miss.lost_usd for record in records[2:])
    assert Decimal(result["lost_usd"]) == lost
    assert sum(Decimal(problem["lost_usd"]) for problem in result["problems"]) == lost
    assert result["unexplained_share"] == pytest.approx(float(records[2].miss.lost_usd / lost))
    assert [each["calls"] for each in result["compaction"]] == [1]
    out = said(command)
    assert "of that is unexplained" in out
    assert "Not counted as lost: 1 compaction" in out
    assert "API prices" not in out


def test_the_fix_is_that_of_most_dollars_and_not_of_the_dearest_miss():
    def part(fix, usd):
        return Part(model=MODEL, fix=fix, lost_tokens=1, lost_usd=Decimal(usd))

    assert typical([part("longer", 2), part("longer", 2), part(TOO_LONG, 3)]).fix == "longer"


def test_text_shared_in_instructions_is_told_to_move_and_that_saves_the_loss(command):
    def played(place):
        records, url = [], home_url("openai-responses", "gpt-5.6")
        bodies = (json.dumps({"model": "gpt-5.6"} | place(f"Question {n}")) for n in range(20))
        requests = [TextRequest(n * 10, url, body.encode()) for n, body in enumerate(bodies)]
        play(Traffic(requests), Settings(), keep=records.append)
        return records

    def message(role, text):
        return {"role": role, "content": [{"type": "input_text", "text": text}]}

    before = played(lambda text: {"instructions": RULES, "input": [message("user", text)]})
    after = played(lambda text: {"input": [message("developer", RULES), message("user", text)]})
    assert {record.miss.fix for record in before if record.miss} == {UNMARKABLE}
    stored(before)
    [problem] = explained(command)["problems"]
    assert problem["fix"] == UNMARKABLE
    saved = input_cost(before) - input_cost(after)
    assert 0.8 < saved / Decimal(problem["lost_usd"]) < 1.2


def test_a_templates_advice_is_given_once_for_all_documents(command, tmp_path):
    def asked(document, question):
        text = workloads.text(1500, "report", document) + f"\nQuestion {question}?"
        return chat(0, "") | {"system": None, "messages": [{"role": "user", "content": text}]}

    requests = [asked(document, n) for document in range(3) for n in range(6)]
    log = save(tmp_path / "log.jsonl", *({k: v for k, v in r.items() if v} for r in requests))
    [template] = explained(command, log)["templates"]
    assert (template["calls"], template["variants"]) == (18, 3)
    assert said(command, log).count("Put the fixed text first") == 1
