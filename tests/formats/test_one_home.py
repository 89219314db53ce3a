"""Only `formats/` knows the wire, and a new format is one class and one line in a table."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import keepwarm
from keepwarm import Conversation, Engine, KeepwarmError, Prompt, Settings
from keepwarm.formats import DIALECTS
from keepwarm.formats.base import Dialect, text_part
from keepwarm.formats.blocks import Run, Section
from keepwarm.formats.reply import Counts
from keepwarm.tools.probe.target import find_target

SOURCE = Path(keepwarm.__file__).parent
HOMES = ("formats/", "providers/", "simulator/")

# The two files that may spell a vendor's request field.
ALLOWED = {
    "cli/demo_agent.py",  # it plays a user's program
    "ledger/captures.py",  # it names the fields that are not searched for credentials
}

# Fields that only a vendor would spell. They count wherever they stand.
VENDORS_ALONE = set(
    """
    cache_control cachePoint prompt_cache_key prompt_cache_options prompt_cache_retention
    prompt_cache_breakpoint cachedContent cached_content max_tokens max_completion_tokens
    max_output_tokens maxTokens maxOutputTokens inferenceConfig generationConfig generation_config
    systemInstruction system_instruction toolConfig tool_config toolSpec tool_choice tool_calls
    tool_call_id tool_use_id input_schema inputSchema functionDeclarations function_declarations
    defer_loading modelId anthropic_version additionalModelRequestFields stream_options
    include_usage previous_response_id reasoning_effort response_format output_config
    budget_tokens context_management mcp_servers fallback_credit_token
    """.split()  # noqa: SIM905
)
# Fields that are everyday words too. They count as a key, or in a list of such fields. `model`
# is left out, as it is also a column of every report.
EVERYDAY = set(
    """
    messages system tools contents input instructions content parts role stream store thinking
    reasoning
    """.split()  # noqa: SIM905
)
# Where one of those words is the key of something other than a request.
OTHER_MEANINGS = {
    "accounting/": {"input"},  # a price
    "clients/over_httpx.py": {"stream"},  # an argument of httpx
    "clients/bedrock.py": {"stream"},  # botocore's parsed reply
    "tools/replay/traffic.py": {"system"},  # a word of a block's label
    "tools/importing/": {"role", "content", "thinking"},  # an agent's log
}


def fields_in(source):
    found = set()
    for node in ast.walk(ast.parse(source)):
        keys, listed = [], set()
        match node:
            case ast.Constant(value=str() | bytes() as value):
                text = value if isinstance(value, str) else value.decode("latin-1")
                found |= {*text.split("."), *re.findall(r'"(\w+)"', text)} & VENDORS_ALONE
                found |= set(re.findall(r'"(\w+)":', text)) & EVERYDAY  # JSON written by hand
            case ast.keyword(arg=name) if name in VENDORS_ALONE:
                found.add(name)
            case ast.Dict():
                keys = node.keys
            case ast.Subscript():
                keys = [node.slice]
            case ast.Compare(ops=[ast.In() | ast.NotIn()]):
                keys = [node.left]
            case ast.Call(func=ast.Name(id="dict") | ast.Attribute(attr="create" | "update")):
                found |= {keyword.arg for keyword in node.keywords} & EVERYDAY
            case ast.Call(
                func=ast.Name(id="dig") | ast.Attribute(attr="node" | "items" | "without")
            ):
                keys = node.args
            case ast.Call(func=ast.Attribute(attr="get" | "pop" | "setdefault")):
                keys = node.args[:1]
            case ast.Tuple() | ast.List() | ast.Set():
                listed = everyday(node.elts)
        # "tools" and "system" together are also our own names for a prompt's sections.
        found |= everyday(keys) | (
            listed if len(listed) > 1 and listed - {"tools", "system"} else set()
        )
    return found


def everyday(nodes):
    return {node.value for node in nodes if isinstance(node, ast.Constant)} & EVERYDAY


def test_at_most_two_other_files_spell_a_request_field():
    spelled = {}
    for path in SOURCE.rglob("*.py"):
        name = path.relative_to(SOURCE).as_posix()
        others = [words for where, words in OTHER_MEANINGS.items() if name.startswith(where)]
        if not name.startswith(HOMES):
            spelled[name] = fields_in(path.read_text("utf-8")).difference(*others)
    assert len(ALLOWED) <= 2
    assert {name: found for name, found in spelled.items() if found and name not in ALLOWED} == {}
    assert spelled["cli/demo_agent.py"] >= {"messages", "max_tokens"}


@pytest.mark.parametrize(
    ("source", "fields"),
    [
        ('body["messages"]', {"messages"}),
        ('body.get("system")', {"system"}),
        ('"contents" in body', {"contents"}),
        ('body | {"input": []}', {"input"}),
        ("dict(tools=[])", {"tools"}),
        ("send(max_tokens=1)", {"max_tokens"}),
        ('FIELD = "inferenceConfig.maxTokens"', {"inferenceConfig", "maxTokens"}),
        ("""b'"cache_control"' in body""", {"cache_control"}),
        ("""b'{"role":"user"}'""", {"role"}),
        ('KEYS = ("messages", "input")', {"messages", "input"}),
        ('block.role == "system"', set()),
        ('"Raise max_tokens, or send fewer tools."', set()),
    ],
)
def test_the_search_finds_fields_and_not_words(source, fields):
    assert fields_in(source) == fields


def test_a_call_loads_no_conversation_code():
    program = "import keepwarm, sys; keepwarm.wrap, keepwarm.Engine(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "keepwarm.formats.gemini" in loaded
    unwanted = r"keepwarm\.(agent|formats\.(\w+\.conversation|writer|turns))"
    assert [name for name in loaded if re.match(unwanted, name)] == []


class Toy(Dialect):
    """The least that a format can be."""

    name = "toy"

    def serves(self, path):
        return path.endswith("/toy")

    def runs(self, document, rules):
        return [Run(Section.MESSAGES, ("lines",), *document.items("lines"))]

    def parts(self, run, item):
        yield text_part(item, None, "user")

    def observe(self, reply, event):
        reply.merge(event.get("spent"))
        reply.complete = reply.ended = True

    def counts(self, usage, headers):
        return Counts(total_input=usage["in"], read=usage["reused"], output=usage["out"])


BASE = "http://127.0.0.1:9"
HEADERS = {"authorization": "Bearer dummy"}
MODEL = "claude-sonnet-4-6"
BODY = json.dumps({"model": MODEL, "lines": ["Be brief. " * 4000, "Hello"]}).encode()
# Everything is switched on, at a provider that takes markers.
EAGER = Settings(keep_alive=True, stabilize=True, providers={"anthropic": {"base_url": BASE}})


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setitem(DIALECTS, "toy", Toy())


def test_a_new_format_is_metered_and_never_edited_or_pinged(toy):
    now = 1_790_000_000
    engine = Engine(EAGER, clock=lambda: now)
    for _ in range(6):
        call = engine.prepare(f"{BASE}/toy", HEADERS, BODY)
        assert (call.body, call.headers) == (BODY, HEADERS)
        call.start(200, {"content-type": "application/json"})
        call.feed(b'{"spent": {"in": 10000, "reused": 9000, "out": 20}}')
        record = call.finish()
        now += 290
        assert engine.due_pings() == []
    assert (record.dialect, record.model, record.flags) == ("toy", MODEL, ())
    assert record.usage == keepwarm.Usage(uncached=1000, cache_read=9000, output=20)
    assert float(record.cost) == (1000 * 3 + 9000 * 0.3 + 20 * 15) / 1e6


def test_what_a_new_format_cannot_do_is_refused_plainly(toy):
    with pytest.raises(KeepwarmError, match="cannot be warmed"):
        Engine(EAGER).prepare_warming(f"{BASE}/toy", HEADERS, BODY)
    with pytest.raises(KeepwarmError, match="--dialect is one of anthropic, "):
        find_target(EAGER, BASE, MODEL, "toy", None)
    with pytest.raises(KeepwarmError, match="allowed: anthropic, "):
        Conversation(Prompt(), MODEL, dialect="toy")
    assert Prompt([{"name": "find", "input_schema": {}}]).tools[0].name == "find"


def test_a_conversation_saved_in_an_unknown_dialect_is_refused_plainly():
    saved = Conversation(Prompt(), MODEL).dumps().replace('"dialect":"anthropic"', '"dialect":"x"')
    with pytest.raises(KeepwarmError, match="Unknown dialect 'x'"):
        Conversation.loads(saved, Prompt())
