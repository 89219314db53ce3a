"""`stabilize = "split"`, against the simulator."""

import json
import logging
import random
import re
import unicodedata

import pytest

from keepwarm import Engine, KeepwarmError, Settings
from keepwarm.runtime.config import build_settings
from keepwarm.simulator import Simulator, VirtualClock
from keepwarm.simulator.requests import home_url
from keepwarm.simulator.translate import from_chat
from keepwarm.tools.replay.filler import prose
from tests.support.calls import (
    ANTHROPIC,
    CHAT,
    KEY,
    RESPONSES,
    SONNET,
    assistant,
    claude,
    markers,
    prepare,
    send,
    user,
)

MARK = {"type": "ephemeral"}
TARGETS = [
    ("anthropic", SONNET),
    ("anthropic", "claude-sonnet-5-5"),
    ("converse", "us.anthropic.claude-sonnet-4-6"),
    ("openai-chat", "gpt-5.6"),
    ("openai-chat", "anthropic/claude-sonnet-4.6"),
    ("openai-responses", "gpt-5.6"),
]
ENDS = re.compile(r"(\n|[.!?\u061f\u06d4\u0964] |[\u3002\uff01\uff1f\uff61])\Z")


@pytest.fixture(autouse=True)
def no_faults(caplog):
    yield
    logged = caplog.get_records("call")
    assert not [r.message for r in logged if r.levelno >= logging.WARNING and ".py:" in r.message]


class World:
    def __init__(self, dialect="anthropic", model=SONNET, **settings):
        self.clock, self.dialect, self.model = VirtualClock(), dialect, model
        self.settings = Settings(**{"stabilize": "split", **settings})
        self.simulator, self.engine = Simulator(self.clock), self.worker()

    def worker(self):
        return Engine(self.settings, self.clock)

    def send(self, request, url=ANTHROPIC, headers=KEY):
        self.clock.advance(5)
        call = prepare(self.engine, request, url, headers)
        self.sent = json.loads(call.body)
        return send(call, self.simulator)

    def chat(self, *messages):
        _, request = from_chat({"messages": list(messages)}, self.dialect, self.model)
        return self.send(request, home_url(self.dialect, self.model))

    def ask(self, prompt, role="user"):
        return self.chat({"role": role, "content": prompt}, *[user("Go")] * (role == "system"))

    @property
    def pieces(self):
        return [piece for piece in texts_in(self.sent) if piece != "Go"]


def texts_in(value, key=""):
    if isinstance(value, dict):
        names = sorted(value, key=lambda name: name != "system")
        return [text for name in names for text in texts_in(value[name], name)]
    if isinstance(value, list):
        return [text for inner in value for text in texts_in(inner, key)]
    return [value] if key in ("text", "content", "system", "input") else []


def report(name):
    return prose(12_000, name) + "\n"


def question(name, number):
    return f"{report(name)}Question: {prose(100, (name, number))}"


def taught(world, role="user"):
    for number in range(3):
        world.ask(question("first", number), role)
    return world


def block(text, **more):
    return {"type": "text", "text": text, **more}


@pytest.mark.parametrize("role", ["system", "user"])
@pytest.mark.parametrize(("dialect", "model"), TARGETS)
def test_a_new_document_is_cut_on_first_sight_and_then_read(dialect, model, role):
    world = taught(World(dialect, model), role)
    first = world.ask(question("second", 0), role)
    assert world.pieces[0] == report("second")
    assert first.flags == ("system_split" if role == "system" else "message_split",)
    assert world.ask(question("second", 1), role).usage.hit_rate > 0.95


FRAGMENTS = [
    *("word ", "End. ", "Why? ", "\n", "\r\n", "\n\n\n", " " * 300 + "\n", "\u3000\n", "\\", '"'),
    *(
        "\u6f22\u5b57",
        "\u3002",
        "\u3002\u0301",
        ". \u200d",
        "\n\ufe0f",
        "e\u0301",
        "\U0001f469\u200d",
    ),
]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("dialect", "model"), TARGETS)
def test_pieces_join_back_whole_and_none_is_blank(dialect, model, seed):
    rng, world, cuts = random.Random(seed), World(dialect, model), 0
    role = "system" if seed % 2 else "user"

    def made_up(most):
        return "".join(rng.choices(FRAGMENTS, k=rng.randint(0, most)))

    prompts = [prose(5000, seed) + made_up(200)]
    for _ in range(30):
        earlier = rng.choice(prompts)
        kept = earlier[: len(earlier) - rng.choice([0, 1, 5, rng.randrange(len(earlier) // 4)])]
        prompts.append(kept + rng.choice([made_up(3), made_up(100), " \n" * rng.randint(1, 300)]))
        world.ask(prompts[-1], role)
        assert "".join(world.pieces) == prompts[-1]
        assert all(piece.strip() for piece in world.pieces)
        assert all(ENDS.search(piece) for piece in world.pieces[:-1])
        for piece in world.pieces[1:]:
            assert unicodedata.category(piece[0])[0] != "M"
            assert piece[0] != "\u200d"
        cuts += len(world.pieces) - 1
    assert cuts > 10


@pytest.mark.parametrize("stop", [". ", "\u3002", "\u0964 "])
def test_text_with_no_newline_is_cut_at_a_sentence(stop):
    world = World()
    for number in range(4):
        prompt = question("one", number).replace(".\n", stop).replace("\n", stop)
        record = world.ask(prompt)
    assert world.pieces[0].endswith(stop)
    assert record.usage.hit_rate > 0.95


def test_text_with_no_sentence_is_left_whole():
    world = World()
    for number in range(4):
        assert world.ask("ab" * 9000 + str(number)).flags == ()


def test_shared_text_that_just_reaches_the_minimum_is_cached():
    world, shared = World(), prose(4550, "rules") + "\n"
    for number in range(4):
        record = world.ask(shared + prose(9000, number), "system")
    assert world.pieces[0] == shared
    assert record.usage.cache_read in range(1024, 1040)


@pytest.mark.parametrize("ending", ["", "Thought:", "\nWhat next?\nAnswer in JSON."])
@pytest.mark.parametrize(("dialect", "model"), TARGETS)
def test_a_transcript_keeps_its_cuts_beyond_the_lookback(dialect, model, ending):
    world, transcript, before = World(dialect, model), report("task"), []
    for step in range(26):
        record = world.ask(transcript + ending)
        assert world.pieces[: len(before)] == before
        assert step < 3 or record.usage.hit_rate > 0.9
        before = world.pieces[:-1]
        transcript += f"Action: {prose(700, step)}\n"
    assert len(before) > 20


def test_a_transcript_in_the_system_text_is_read_up_to_its_last_step():
    world, transcript = World(), report("task")
    for step in range(30):
        record = world.ask(f"{transcript}What next?", "system")
        assert step < 3 or record.usage.cache_write < 250
        transcript += f"Action: {prose(700, step)}\n"


def test_workers_and_restarts_cut_alike_from_hashes_alone():
    world, transcript = taught(World()), report("task")
    for step in range(5):
        transcript += f"Action: {prose(700, step)}\n"
        world.ask(f"{transcript}Question: next?")
    lessons, snapshot = world.engine.take_lessons(), world.engine.snapshot()
    assert not re.search(rb"Quest|Action|customer|invoice", b"".join([*lessons, snapshot]))
    told, restored = world.worker(), world.worker()
    told.learn(lessons)
    restored.restore(snapshot)
    for prompt in question("new", 0), f"{transcript}{prose(700, 'more')}\nQuestion: next?":
        request = {"model": SONNET, "max_tokens": 9, "messages": [user(prompt)]}
        cut = [
            texts_in(json.loads(prepare(e, request).body)) for e in (world.engine, told, restored)
        ]
        assert cut[0] == cut[1] == cut[2] != [prompt]


def test_another_account_teaches_nothing():
    world = taught(World())
    request = {"model": SONNET, "max_tokens": 9, "messages": [user(question("first", 5))]}
    assert world.send(request, headers={"x-api-key": "other"}).flags == ()


@pytest.mark.parametrize(("dialect", "model"), TARGETS)
def test_conversations_keep_their_cache_whatever_is_learned_since(dialect, model):
    world = World(dialect, model)
    chats = [[user(question("one", number))] for number in range(3)]
    names = [world.chat(*chat).conversation for chat in chats]
    for number in range(3):  # these part from it earlier
        world.ask(report("one")[:7000] + prose(2000, number))
    for turn in range(3):
        for chat, name in zip(chats, names, strict=True):
            chat += [assistant(prose(400, turn)), user("Go")]
            record = world.chat(*chat)
            assert (record.conversation, record.miss) == (name, None)
            assert record.usage.hit_rate > 0.9


def test_a_retry_repeats_the_cuts_on_a_worker_that_would_make_none():
    world = taught(World())
    request = {"model": SONNET, "max_tokens": 9, "messages": [user(question("new", 0))]}
    world.send(request)
    other = Engine(clock=world.clock)
    other.learn(world.engine.take_lessons())
    retry = prepare(other, request | {"fallback_credit_token": "token"})
    assert json.loads(retry.body)["messages"] == world.sent["messages"]
    assert len(world.pieces) == 2


def test_a_callers_marker_still_ends_its_text():
    world, mark = World(), MARK | {"ttl": "1h"}
    for number in range(4):
        asked = user([block(question("one", number), cache_control=mark)])
        record = world.send(claude(asked, system="Go"))
    assert world.sent["messages"][0]["content"][1]["cache_control"] == mark
    assert record.usage.hit_rate > 0.95


@pytest.mark.parametrize("replaces", [False, True])
def test_nothing_is_cut_that_could_get_no_marker(replaces):
    world = World(replace_markers=replaces)
    for number in range(4):
        system = [block(name, cache_control=MARK) for name in "abcd"]
        record = world.send(claude(user(question("one", number)), system=system))
    assert ("message_split" in record.flags) is replaces


@pytest.mark.parametrize("kind", ["document", "search_result", "citing", "tool_result"])
def test_citations_and_what_they_cite_are_left_alone(kind):
    world = World()
    for number in range(4):
        text, on = question("one", number), {"citations": {"enabled": True}}
        cited = {"type": "char_location", "cited_text": "A", "document_index": 0}
        content = {
            "document": {"type": kind, "source": {"type": "content", "content": [block(text)]}}
            | on,
            "search_result": {"type": kind, "source": "s", "title": "t", "content": [block(text)]},
            "citing": block(text, citations=[cited]),
            "tool_result": {"type": kind, "tool_use_id": "a", "content": text},
        }[kind]
        call = prepare(world.engine, claude(user([content]), system="Go"))
        (sent,) = json.loads(call.body)["messages"][0]["content"]
        assert {name: sent[name] for name in sent if name != "cache_control"} == content
        call.start(200, {})
        call.finish()


@pytest.mark.parametrize("annotations", [[], [{"type": "url_citation"}]])
def test_a_scratchpad_in_the_models_turn_is_cut_unless_it_cites(annotations):
    world = World()
    for number in range(4):
        notes = assistant(question("one", number)) | {"annotations": annotations}
        request = {"model": "gpt-5.6", "messages": [user("Go"), notes, user("Go")]}
        record = world.send(request, CHAT)
    assert record.flags == (() if annotations else ("message_split",))


def test_a_bare_input_is_cut_and_instructions_are_not():
    world = World()
    for number in range(4):
        request = {"model": "gpt-5.6", "input": question("one", number)}
        record = world.send(request, RESPONSES)
    assert list(markers(world.sent)) == ["input[0].content[0]"]
    assert record.usage.hit_rate > 0.95
    for number in range(4):
        request = {"model": "gpt-5.6", "instructions": question("two", number), "input": "Go"}
        assert "system_split" not in world.send(request, RESPONSES).flags


def test_it_moves_and_reorders_nothing():
    world, tools = World(), [{"name": name, "input_schema": {"type": "object"}} for name in "ba"]
    for number in range(4):
        system = f"{report('rules')}Current time: 2020-03-04 10:0{number}"
        record = world.send(claude(user("Go"), system=system, tools=tools))
    assert "".join(world.pieces) == system
    assert [tool["name"] for tool in world.sent["tools"]] == ["b", "a"]
    assert record.usage.cache_read > 2700


@pytest.mark.parametrize("model", ["gpt-4o", "deepseek-chat"])
def test_a_cache_without_markers_needs_no_cut(model):
    assert taught(World("openai-chat", model)).ask(question("first", 9)).flags == ()


def test_a_rejected_cut_is_taken_back():
    world = taught(World())
    request = {"model": SONNET, "max_tokens": 9, "messages": [user(question("first", 9))]}
    call = prepare(world.engine, request)
    call.start(400, {})
    assert json.loads(call.fallback().body) == request


def test_shadow_cuts_nothing_and_projects_what_cutting_would_cost():
    real, shadow = World(), World(prompt_cache="shadow")
    for number in range(12):
        prompt = question(number // 4, number)
        cost, projected = real.ask(prompt).cost, shadow.ask(prompt).projected_cost
        assert shadow.pieces == [prompt]
        assert projected == pytest.approx(cost, rel=type(cost)("0.03"))


def test_the_setting():
    assert build_settings('stabilize = "split"', None, {}).stabilize == "split"
    for typed, value in ("split", "split"), ("1", True), ("false", False):
        assert build_settings("", None, {"KEEPWARM_STABILIZE": typed}).stabilize == value
    with pytest.raises(KeepwarmError, match='true, false or "split"'):
        Settings(stabilize="cut")


def test_a_new_document_is_cut_early_where_questions_differ_much_in_length():
    world = World()
    for name, size in (("first", 2500), ("second", 200), ("third", 1200)):
        for number in range(3):
            world.ask(report(name) + prose(size, (name, number)))
    world.ask(report("new") + prose(1000, "one"))
    record = world.ask(report("new") + prose(1000, "two"))
    assert record.usage.hit_rate > 0.5
