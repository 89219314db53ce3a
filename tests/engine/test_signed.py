"""`stabilize` on a model that binds thinking to the prefix, judged by the simulator's check."""

import json
import logging
import random
from datetime import UTC, datetime

import pytest

from keepwarm import Engine, Settings
from keepwarm.simulator import Simulator, VirtualClock
from tests.support.calls import ANTHROPIC, KEY, answer, assistant, claude, prepare, send, user

MODEL = "claude-sonnet-5-5"
CONVERSE = f"https://bedrock-runtime.us-east-1.amazonaws.com/model/us.anthropic.{MODEL}/converse"
INVOKE = CONVERSE.replace("converse", "invoke")
RULES = "".join(f"Always be kind about matter {'abcdefgh'[n % 8] * 9}.\n" for n in range(200))
DOCUMENT = "".join(f"Fact {n} is about thing {n * 7}.\n" for n in range(300))
TODAY = f"Today is {datetime.fromtimestamp(VirtualClock()(), UTC).date()}\n"
NAMES = ("Ann", "Bo", "Cy", "Di", "Eve", "Flo", "Gus", "Hal")
ADAPTIVE = {"type": "adaptive"}
SHAPES = {
    "per-customer": lambda name: f"{RULES}The customer is {name}, who likes tea.",
    "first-line": lambda name: f"You are talking to {name}.\n{RULES}",
    "dated": lambda name: TODAY + RULES,
    "all": lambda name: f"You are talking to {name}.\n{TODAY}{RULES}Greet {name} by name.",
}
STABILIZING = [{"stabilize": True}, {"stabilize": "split"}, {"stabilize": True, "rollout": 0.5}]
DEPLOYS = [*STABILIZING, {}, {"stabilize": False}, {"stabilize": True, "prompt_cache": "off"}]
SETTINGS = [
    *STABILIZING,
    {"stabilize": True, "replace_markers": True},
    {"stabilize": True, "prompt_cache": "shadow"},
    {"prompt_cache": "off"},
    {},
]


@pytest.fixture(autouse=True)
def no_faults(caplog):
    yield
    logged = caplog.get_records("call")
    assert not [r.message for r in logged if r.levelno >= logging.WARNING and ".py:" in r.message]


class World:
    def __init__(self):
        self.clock = VirtualClock()
        self.simulator = Simulator(self.clock)

    def engine(self, learned=None, **settings):
        engine = Engine(Settings(**settings), self.clock)
        if learned is not None:
            engine.restore(learned.snapshot())
        return engine

    def send(self, engine, request, url=ANTHROPIC, headers=KEY):
        """The record, the reply and the last try."""
        self.clock.advance(5)
        call = prepare(engine, request, url, headers)
        while True:
            reply = self.simulator.respond(call.url, call.headers, call.body)
            call.start(reply.status, reply.headers)
            if (instead := call.fallback()) is None:
                record = answer(call, reply.body, reply.status, reply.headers)
                return record, json.loads(reply.body), call
            call = instead


class Chat:
    """A caller that sends each reply back whole, thinking and all."""

    def __init__(self, system, opening="Hi", url=ANTHROPIC, headers=KEY, tools="cab"):
        self.system, self.url, self.headers, self.tools = system, url, headers, list(tools)
        self.history, self.thinking = [user(opening)], ADAPTIVE

    def request(self):
        if self.url == CONVERSE:
            schema = {"inputSchema": {"json": {"type": "object"}}}
            return {
                "system": [{"text": self.system}],
                "toolConfig": {"tools": [{"toolSpec": {"name": n, **schema}} for n in self.tools]},
                "messages": [
                    user([{"text": turn["content"]}]) if turn["role"] == "user" else turn
                    for turn in self.history
                ],
                "additionalModelRequestFields": {"thinking": self.thinking},
            }
        tools = [{"name": name, "input_schema": {"type": "object"}} for name in self.tools]
        more = {"tools": tools} | ({"thinking": self.thinking} if self.thinking else {})
        more |= {"anthropic_version": "bedrock-2023-05-31"} if self.url == INVOKE else {}
        return claude(*self.history, model=MODEL, system=self.system, **more)

    def turn(self, world, engine):
        record, reply, self.call = world.send(engine, self.request(), self.url, self.headers)
        if record.status == 200:
            content = reply.get("output", {"message": reply})["message"]["content"]
            assert ("signature" in json.dumps(content)) == (self.thinking == ADAPTIVE)
            self.history += [assistant(content), user("And then?")]
        return record


def taught(world, shape, url=ANTHROPIC):
    engine = world.engine(stabilize=True)
    for name in NAMES[2:]:
        Chat(SHAPES[shape](name), f"I am {name}", url).turn(world, engine)
    return engine


def random_chats(rng):
    url, shape = rng.choice([ANTHROPIC, ANTHROPIC, CONVERSE]), rng.choice(list(SHAPES))
    hinted = KEY | {"x-keepwarm-stable-prefix": RULES[:5000]}
    return [
        Chat(
            SHAPES[shape](name),
            rng.choice(["Hi", f"I am {name}", f"{DOCUMENT}Question: who is {name}?"]),
            url,
            hinted if shape == "per-customer" and rng.random() < 0.3 else KEY,
            rng.choice(["abc", "cab"]),
        )
        for name in NAMES
    ]


@pytest.mark.parametrize("seed", range(12))
def test_while_state_is_kept_no_turn_is_rejected(seed):
    """Across replicas, restarts and every change of setting."""
    rng, world, flags = random.Random(seed), World(), set()
    chats, fleet = random_chats(rng), [world.engine(stabilize=True) for _ in range(3)]
    for step in range(45):
        at = rng.randrange(len(fleet))
        if step > 8 and rng.random() < 0.4:
            fleet[at] = world.engine(fleet[at], **rng.choice(SETTINGS))
        record = rng.choice(chats[: 2 + step // 4]).turn(world, fleet[at])
        lessons = fleet[at].take_lessons()
        for other in fleet[:at] + fleet[at + 1 :]:
            other.learn(lessons)
        assert record.status == 200
        flags.update(record.flags)
    assert not flags & {"fallback", "thinking_dropped"}
    assert flags & {"tools_sorted", "lines_moved", "system_split"}


@pytest.mark.parametrize("seed", range(12))
def test_with_state_lost_or_late_no_call_fails(seed):
    rng, world = random.Random(seed), World()
    chats, fleet = random_chats(rng), [world.engine(stabilize=True) for _ in range(3)]
    for step in range(45):
        at = rng.randrange(len(fleet))
        if rng.random() < 0.1:
            fleet[at] = world.engine(**rng.choice(DEPLOYS))
        elif rng.random() < 0.1:
            fleet[at] = world.engine(fleet[at - 1], **rng.choice(DEPLOYS))
        assert rng.choice(chats[: 2 + step // 4]).turn(world, fleet[at]).status == 200
        if rng.random() < 0.4:
            fleet[at - 1].learn(fleet[at].take_lessons())


@pytest.mark.parametrize("shape", SHAPES)
def test_a_signed_conversation_reads_the_shared_text_and_its_own_history(shape):
    world = World()
    engine, chat = taught(world, shape), Chat(SHAPES[shape]("Ann"))
    records = [chat.turn(world, engine) for _ in range(4)]
    assert all(record.usage.cache_read > len(RULES) / 5 for record in records)
    assert records[-1].usage.hit_rate > 0.95
    assert not any("fallback" in record.flags for record in records)


def test_a_message_that_was_cut_stays_cut():
    world = World()
    engine = world.engine(stabilize="split")
    for name in NAMES:
        chat = Chat("Be brief.", f"{DOCUMENT}Question: who is {name}?")
        chat.turn(world, engine)
    record = chat.turn(world, world.engine(engine))
    assert record.flags == ("message_split",)
    assert record.usage.hit_rate > 0.95


def test_what_is_learned_later_does_not_reach_a_signed_conversation():
    world, chat = World(), Chat(SHAPES["first-line"]("Ann"), tools="abc")
    chat.turn(world, engine := world.engine(stabilize=True))
    for name in NAMES:
        last = Chat(SHAPES["first-line"](name), f"I am {name}").turn(world, engine)
    world.clock.advance(7200)
    assert "lines_moved" in last.flags
    assert chat.turn(world, engine).flags == ()


def test_edits_that_follow_from_the_request_need_no_state():
    world, chat, rng = World(), Chat(TODAY + RULES), random.Random(1)
    for _ in range(5):
        rng.shuffle(chat.tools)
        record = chat.turn(world, world.engine(stabilize=True))
        assert set(record.flags) - {"tools_sorted"} == {"lines_moved"}
    assert set(chat.turn(world, world.engine()).flags) - {"tools_sorted"} == {
        "fallback",
        "lines_moved",
    }


@pytest.mark.parametrize(
    ("url", "thinking"),
    [
        (ANTHROPIC, ADAPTIVE),
        (CONVERSE, ADAPTIVE),
        (INVOKE, ADAPTIVE),
        (ANTHROPIC, {"type": "disabled"}),
    ],
)
def test_lost_edits_cost_the_thinking_and_say_so(url, thinking, caplog):
    world, headers = World(), KEY | {"Anthropic-Beta": "theirs"}
    chat = Chat(SHAPES["per-customer"]("Ann"), url=url, headers=headers)
    assert "system_split" in chat.turn(world, taught(world, "per-customer", url)).flags
    chat.thinking, engine = thinking, world.engine(stabilize=True)
    assert chat.turn(world, engine).flags == ("fallback", "thinking_dropped")
    assert "allowed to drop" in caplog.text
    assert chat.turn(world, engine).flags == ("thinking_dropped",)
    (betas,) = (value for name, value in chat.call.headers.items() if "beta" in name.lower())
    assert betas.startswith("theirs")


@pytest.mark.parametrize("url", [ANTHROPIC, CONVERSE])
@pytest.mark.parametrize(
    "system",
    [
        "Current time: 10:15:{:02}\n" + RULES,
        "You are talking to Ann.\nCurrent time: 9:15 and {} seconds\n" + RULES,
        RULES + "Current time: 10:15:{:02}",
    ],
)
def test_a_clock_keeps_its_thinking_while_one_worker_holds_its_notes(system, url):
    world, chat = World(), Chat("", url=url)
    engine = world.engine(stabilize=True)
    for second, name in enumerate(NAMES):
        Chat(system.format(second).replace("Ann", name * 2), name, url).turn(world, engine)
    for second in (8, 9, 9, 10, 11):
        chat.system = system.format(second)
        record = chat.turn(world, engine)
        assert set(record.flags) == {"lines_moved", "tools_sorted"}
    assert record.usage.hit_rate > 0.9
    assert chat.call.body.count(b"Current time") == 4
    assert b"Current time" not in b"".join([engine.snapshot(), *engine.take_lessons()])

    engine = world.engine(engine, stabilize=True)
    for second in (11, 12, 13):
        chat.system = system.format(second)
        record = chat.turn(world, engine)
        assert "thinking_dropped" in record.flags
    assert "fallback" not in record.flags


def test_a_form_outlasts_the_eviction_of_its_turns():
    world = World()
    engine, chat = taught(world, "all"), Chat(SHAPES["all"]("Ann"))
    for _ in range(7):
        assert "fallback" not in chat.turn(world, engine).flags
        engine.memory.past_edits.forms.clear()


@pytest.mark.parametrize("url", [ANTHROPIC, CONVERSE])
@pytest.mark.parametrize("streamed", [False, True])
def test_equal_first_turns_keep_their_own_forms(url, streamed):
    world, chats = World(), [Chat(RULES, url=url) for _ in range(2)]
    engine = None
    for chat, stabilize in zip(chats, (True, False), strict=True):
        engine = world.engine(engine, stabilize=stabilize)
        chat.turn(world, world.engine(stabilize=stabilize))  # the same reply, to keep
        request = Chat(RULES, url=url).request()
        if streamed and url == CONVERSE:
            send(prepare(engine, request, f"{url}-stream"), world.simulator)
        else:
            send(
                prepare(engine, request | {"stream": True} if streamed else request, url),
                world.simulator,
            )
    assert [chat.turn(world, engine).flags for chat in chats] == [("tools_sorted",), ()]


def test_a_caller_may_drop_its_older_thinking():
    world = World()
    engine, chat = taught(world, "all"), Chat(SHAPES["all"]("Ann"))
    for _ in range(5):
        assert "fallback" not in chat.turn(world, engine).flags
        for turn in chat.history[1:-2:2]:
            turn["content"] = turn["content"][-1:]


def test_a_callers_own_error_is_not_hidden():
    world, chat = World(), Chat(RULES)
    chat.turn(world, engine := world.engine())
    chat.system += "One more rule."
    assert chat.turn(world, engine).status == 400


@pytest.mark.parametrize("mode", ["off", "shadow"])
def test_nor_is_it_hidden_in_a_strange_conversation_that_is_left_unedited(mode):
    world, chat = World(), Chat(RULES)
    chat.turn(world, world.engine(prompt_cache=mode))
    chat.system += "One more rule."
    assert chat.turn(world, world.engine(prompt_cache=mode)).status == 400


def hinting(characters, key=KEY):
    return key | ({"x-keepwarm-stable-prefix": RULES[:characters]} if characters else {})


@pytest.mark.parametrize("hint", [5000, 6000, None])
def test_a_deploy_with_no_state_may_move_or_remove_a_hint(hint):
    world, chat = World(), Chat(RULES, headers=hinting(5000))
    chat.turn(world, world.engine())
    chat.headers = hinting(hint)
    record = chat.turn(world, world.engine())
    assert record.status == 200
    assert ("thinking_dropped" in record.flags) == (hint != 5000)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_deploy_with_no_state_may_delete_stabilize(shape):
    world, chat = World(), Chat(SHAPES[shape]("Ann"))
    chat.turn(world, taught(world, shape))
    assert chat.turn(world, world.engine()).status == 200


@pytest.mark.parametrize("shape", SHAPES)
def test_a_new_key_keeps_the_edits_and_the_thinking(shape):
    world, chat = World(), Chat(SHAPES[shape]("Ann"), headers=hinting(5000))
    engine = taught(world, shape)
    for key in "one", "one", "two", "three":
        assert not {"fallback", "thinking_dropped"} & set(chat.turn(world, engine).flags)
        chat.headers = {"x-api-key": f"dummy-{key}"}


def test_a_hint_cuts_nothing_where_thinking_could_not_be_dropped():
    request = claude(model=MODEL, system=RULES, thinking={"type": "between_tools"})
    system = json.loads(prepare(Engine(), request, headers=hinting(5000)).body)["system"]
    assert [block["text"] for block in system] == [RULES]


def test_nor_is_it_hidden_by_turning_stabilize_off_by_name():
    world, chat = World(), Chat(RULES)
    chat.turn(world, engine := world.engine(stabilize=False))
    chat.system += "One more rule."
    assert chat.turn(world, engine).status == 400


def test_a_moved_first_line_is_found_again_with_no_state():
    world, chat = World(), Chat(SHAPES["first-line"]("Ann"))
    chat.turn(world, taught(world, "first-line"))
    flags = chat.turn(world, world.engine(stabilize=True)).flags
    assert set(flags) == {"fallback", "tools_sorted", "lines_moved"}


def test_with_stabilize_an_edited_history_is_still_the_callers_error():
    world = World()
    engine, chat = taught(world, "per-customer"), Chat(SHAPES["per-customer"]("Ann"))
    for _ in range(4):
        chat.turn(world, engine)
    chat.history[2] = user("Something else")
    assert chat.turn(world, engine).status == 400


def test_shadow_projects_a_signed_conversation_as_it_would_have_been_edited():
    world, chat, costs = World(), Chat(TODAY + RULES), []
    engine = world.engine(stabilize=True, prompt_cache="shadow")
    for _ in range(3):
        request = chat.request()
        costs.append(chat.turn(world, engine))
        assert json.loads(chat.call.body) == request
    assert costs[-1].projected_cost < costs[-1].cost / 2


@pytest.mark.parametrize(
    ("url", "more"),
    [
        ("https://openrouter.ai/api/v1/chat/completions", {"model": f"anthropic/{MODEL}"}),
        (ANTHROPIC, {"thinking": {"type": "between_tools"}}),
        (ANTHROPIC, {"model": "a-private-name"}),
    ],
)
def test_it_does_not_begin_where_thinking_could_not_be_dropped(url, more):
    call = prepare(World().engine(stabilize=True), Chat(RULES).request() | more, url)
    assert answer(call).flags == ("stabilize_stood_down",)


def test_forms_hold_no_text():
    world = World()
    engine = taught(world, "all")
    Chat(SHAPES["all"]("Zebedee")).turn(world, engine)
    stored = b"".join([*engine.take_lessons(), engine.snapshot()])
    assert not [word for word in (b"Zebedee", b"Today", b"Always") if word in stored]
