import json
import os
import re
from decimal import Decimal
from pathlib import Path

import pytest

from keepwarm.ledger import captures
from keepwarm.runtime.process import Runtime
from keepwarm.settings import Settings
from keepwarm.simulator import Simulator, VirtualClock
from tests.support.data import need

MODEL = "claude-sonnet-4-6"
RULES = "".join(f"Rule {n}: keep the zanzibar ledger tidy and brief.\n" for n in range(300))
URL = "http://127.0.0.1:9/v1/messages"  # only a name: the simulator is called in memory


def chat(turn, system=RULES, **more):
    messages = [{"role": "user", "content": "Question 0 about the quokka"}]
    for n in range(turn):
        messages.append({"role": "assistant", "content": f"Answer {n}. " * 40})
        messages.append({"role": "user", "content": f"Question {n + 1} about the quokka"})
    return {"model": MODEL, "max_tokens": 10, "system": system, "messages": messages} | more


def clocked(turn, **more):
    return chat(turn, f"Now: 2026-12-31 09:0{turn}:00\n{RULES}", **more)


def save(path, *requests):
    path.write_text("".join(json.dumps(request) + "\n" for request in requests))
    return path


def explained(command, *args):
    code, out, err = command("explain", *args, "--json")
    assert (code, err) == (0, "")
    return json.loads(out)


def run(requests, start=0, **settings):
    clock = VirtualClock()
    clock.set(max(start, clock()))
    providers = {"anthropic": {"base_url": "http://127.0.0.1:9"}}
    runtime, simulator = Runtime(Settings(providers=providers, **settings), clock), Simulator(clock)
    records = []
    for request in requests:
        clock.set(clock() + 10)
        headers = {"x-api-key": "dummy-header-key", "x-keepwarm-session": "s1"}
        call = runtime.engine.prepare(URL, headers, json.dumps(request).encode())
        reply = simulator.respond(call.url, call.headers, call.body)
        call.start(reply.status, reply.headers)
        for chunk in reply.chunks:
            call.feed(chunk)
        records.append(call.finish())
    runtime.close()
    return records


def home():
    return Path(os.environ["KEEPWARM_HOME"])


def test_a_log_names_the_clock_shows_it_and_recommends_stabilize(command, tmp_path):
    log = save(tmp_path / "log.jsonl", *map(clocked, range(8)))
    result = explained(command, log)
    [problem] = result["problems"]
    assert (problem["cause"], problem["kind"], problem["calls"]) == ("system_changed", "clock", 7)
    assert problem["excerpt"]["offset"] == len("Now: 2026-12-31 09:0")
    assert result["recommendation"]["settings"]["stabilize"] is True
    out = command("explain", log)[1]
    assert "Simulated" in out
    assert "- Now: 2026-12-31 09:06:00" in out
    assert "+ Now: 2026-12-31 09:07:00" in out


def test_a_chat_that_only_appends_has_no_problem(command, tmp_path):
    requests = [chat(turn, cache_control={"type": "ephemeral"}) for turn in range(5)]
    result = explained(command, save(tmp_path / "log.jsonl", *requests))
    assert (result["problems"], result["findings"]) == ([], [])
    assert result["recommendation"]["settings"] == {}


def test_two_short_bodies_show_their_difference_without_driving_the_terminal(command, tmp_path):
    one = save(tmp_path / "a.json", chat(0, "Be kind."))
    other = save(tmp_path / "b.json", chat(0, "Be \x1b[2J[red]\u202ecurt."))
    out = command("explain", one, other)[1]
    assert "character 3" in out
    assert r"+ Be \x1b[2J[red]\u202ecurt." in out


def test_one_request_points_at_volatile_text_in_the_cached_part_alone(command, tmp_path):
    request = chat(0, f"{RULES}Today is 2026-12-31, 09:00.\nStep 4 of 9")
    request["messages"][0]["content"] = "It is 10:30."
    found = explained(command, save(tmp_path / "a.json", request))["suspects"]
    assert [(each["kind"], each["offset"] - len(RULES)) for each in found] == [
        ("clock", 9),
        ("counter", 28),
    ]


@pytest.mark.parametrize(("fixed", "gains"), [(RULES, True), (RULES[:1500], False)])
def test_a_template_is_worth_gathering_only_above_the_minimum(command, tmp_path, fixed, gains):
    opening = "You write the manual for one part of a large program, and that part is "
    requests = [chat(0, f"{opening}{f'part{n} ' * 900}\n{fixed}") for n in range(8)]
    log = save(tmp_path / "log.jsonl", *requests)
    [template] = explained(command, log)["templates"]
    assert template["excerpt"]["offset"] == len(opening + "part")
    assert 0.2 < template["markers_add"] <= 0.25
    assert ("gains nothing" not in " ".join(command("explain", log)[1].split())) is gains


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(chat(0)) + "\n\n{oops\n", "line 3: is not valid JSON"),
        ('{"messages": [{"role": "user", "content": "a"}]}\n' * 2, "give one with --model"),
        ("", "holds no requests"),
    ],
    ids=["bad line", "no model", "empty"],
)
def test_bad_files_get_one_message(command, tmp_path, text, message):
    (tmp_path / "log").write_text(text)
    code, out, err = command("explain", tmp_path / "log")
    assert (code, out) == (1, "")
    assert message in err


def test_the_ledger_is_explained_and_holds_no_prompt_text(command):
    records = run(map(clocked, range(4)))
    result = explained(command, "--session", "s1")
    [problem] = result["problems"]
    assert (problem["kind"], problem["calls"], problem["excerpt"]) == ("clock", 3, None)
    assert Decimal(problem["lost_usd"]) == sum(record.miss.lost_usd for record in records[1:])
    assert result["recommendation"]["settings"] == {"stabilize": True}
    assert explained(command, "--session", "other")["problems"] == []
    assert "`keepwarm explain` says why" in command("report")[1]
    files = [path for path in home().rglob("*") if path.is_file()]
    assert home() / "ledger.db" in files
    assert not (home() / "captures").exists()
    for path in files:
        assert not re.search(rb"zanzibar|quokka|09:0\d:00|dummy-header-key", path.read_bytes())


def test_captures_show_the_text_to_their_owner_and_hold_no_credential(command):
    server = {"type": "url", "name": "m", "url": "http://127.0.0.1:9/dummy-path-key"}
    more = {"mcp_servers": [server | {"authorization_token": "dummy-body-key"}]}
    records = run((clocked(turn, **more) for turn in range(3)), capture=True)
    folder = home() / "captures"
    assert folder.stat().st_mode & 0o777 == 0o700
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o600] * 3
    kept = captures.load(folder, records[0].id)
    assert kept["request"]["system"] == clocked(0)["system"]
    assert "dummy" not in json.dumps(kept)
    assert "+ Now: 2026-12-31 09:02:00" in command("explain")[1]
    assert explained(command, *sorted(folder.iterdir()))["problems"][0]["calls"] == 2


def test_captures_are_pruned_by_age_and_then_by_size(tmp_path, monkeypatch):
    now = 2e9
    for age in (1, 2, 3, captures.MAX_AGE + 1):
        (path := tmp_path / f"{age}.json.gz").write_bytes(b"x" * 5000)
        os.utime(path, (now - age, now - age))
    captures.prune(tmp_path, now)
    assert len(list(tmp_path.iterdir())) == 3
    monkeypatch.setattr(captures, "MAX_BYTES", 12_000)
    captures.prune(tmp_path, now)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1.json.gz", "2.json.gz"]


def test_a_capture_folder_that_cannot_be_made_costs_no_ledger_row(command, caplog):
    home().mkdir()
    (home() / "captures").write_text("")
    run([chat(0)], capture=True)
    assert "Cannot capture requests" in caplog.text
    assert explained(command)["calls"] == 1


def test_the_real_logs(command):
    moved, rebuilt, *_ = explained(command, need("workloads") / "aider.jsonl.xz", "--model", MODEL)[
        "problems"
    ]
    assert moved["excerpt"]["shape"] == "moved"
    assert "added these files" in moved["excerpt"]["old"]
    assert (rebuilt["cause"], rebuilt["place"]) == ("history_changed", "messages[1].content")
    [template] = explained(command, need("workloads") / "repoagent.jsonl.xz", "--model", MODEL)[
        "templates"
    ]
    assert template["prefix_tokens"] < template["fixed_tokens"] < template["minimum"]
