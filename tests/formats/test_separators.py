"""What separates a provider's caches, what does not, and which sizes are guesses."""

import json

import pytest

from keepwarm.formats import DIALECTS
from keepwarm.formats.blocks import Section, weigh
from keepwarm.formats.document import Document
from keepwarm.formats.reader import Keyed, Reader
from keepwarm.providers.catalog import rules_for

TOOLS, SYSTEM, MESSAGES = Section
SCHEMA = {"type": "json_schema", "schema": {"type": "object"}}
TURNS = [{"role": "system", "content": "Rules."}, {"role": "user", "content": "Hello."}]
TOOL = {"tools": [{"name": "look"}]}
BODIES = {
    "anthropic": TOOL | {"system": "Rules.", "messages": TURNS[1:]},
    "converse": {
        "toolConfig": {"tools": [{"toolSpec": {"name": "look"}}]},
        "system": [{"text": "Rules."}],
        "messages": [{"role": "user", "content": [{"text": "Hello."}]}],
    },
    "openai-chat": TOOL | {"messages": TURNS},
    "openai-responses": TOOL | {"input": TURNS},
}
CLAUDE = "anthropic", "anthropic", "claude-sonnet-4-6"
CONVERSE = "converse", "bedrock", "anthropic.claude-sonnet-4-6"
NOVA = "converse", "bedrock", "amazon.nova-pro-v1:0"
CHAT = "openai-chat", "openai", "gpt-5.6"
RESPONSES = "openai-responses", "openai", "gpt-5.6"
GATEWAY = "openai-chat", "openrouter", "anthropic/claude-sonnet-4.6"
FORCED = {"toolConfig": BODIES["converse"]["toolConfig"] | {"toolChoice": {"any": {}}}}


def read(route, **fields):
    dialect, profile, model = route
    document = Document.parse(json.dumps(BODIES[dialect] | fields).encode())
    rules = rules_for(model, profile=profile, dialect=dialect)
    return Reader(Keyed(b"")).read(DIALECTS[dialect], document, rules)


def salts(request):
    return {run.section: [request.settings.get(n) for n in run.settings] for run in request.runs}


@pytest.mark.parametrize(
    ("route", "change", "first_lost"),
    [
        (CLAUDE, {"output_config": {"format": SCHEMA}}, SYSTEM),
        (CLAUDE, {"output_config": {"effort": "low"}}, MESSAGES),
        (CONVERSE, {"outputConfig": {"textFormat": SCHEMA}}, SYSTEM),
        (CONVERSE, {"outputConfig": {"effort": "low"}}, MESSAGES),
        (CONVERSE, FORCED, MESSAGES),
        (NOVA, FORCED, SYSTEM),
        (CHAT, {"prompt_cache_key": "customer"}, TOOLS),
        (CHAT, {"response_format": SCHEMA}, SYSTEM),
        (CHAT, {"reasoning_effort": "low"}, TOOLS),
        (CHAT, {"tool_choice": "none", "response_format": {"type": "text"}}, None),
        (RESPONSES, {"prompt_cache_key": "customer"}, TOOLS),
        (RESPONSES, {"text": {"format": SCHEMA}}, SYSTEM),
        (RESPONSES, {"parallel_tool_calls": False}, TOOLS),
        (RESPONSES, {"service_tier": "flex"}, TOOLS),
        (RESPONSES, {"service_tier": "auto", "parallel_tool_calls": True}, None),
        (GATEWAY, {"reasoning_effort": "low"}, MESSAGES),
        (GATEWAY, {"tool_choice": "required"}, MESSAGES),
        (GATEWAY, {"prompt_cache_key": "customer"}, None),
    ],
)
def test_a_field_takes_effect_in_its_section(route, change, first_lost):
    plain, changed = read(route), read(route, **change)
    differing = [each for each in Section if salts(plain)[each] != salts(changed)[each]]
    assert min(differing, default=None) == first_lost
    # A request that has dropped the field must be able to name it as the cause of its miss.
    named = [run.section for run in plain.runs if changed.settings.keys() & set(run.separators)]
    assert min(named, default=None) == first_lost


def test_a_field_of_an_empty_section_takes_effect_in_the_next():
    assert salts(read(CLAUDE, system=[], output_format=SCHEMA)) != salts(read(CLAUDE, system=[]))


@pytest.mark.parametrize(
    ("route", "slots"),
    [(CLAUDE, (0, 1, 4)), (CONVERSE, (0, 0, 4)), (CHAT, (0, 0, 5)), (RESPONSES, (0, 0, 3))],
)
def test_an_ordinary_request_is_salted_as_stored_hashes_were(route, slots):
    assert list(salts(read(route)).values()) == [[None] * count for count in slots]


def test_a_tool_result_of_one_text_block_is_the_plain_string():
    def blocks(content):
        result = {"type": "tool_result", "tool_use_id": "t", "content": content}
        return read(CLAUDE, messages=[{"role": "user", "content": [result]}]).blocks

    text = {"type": "text", "text": "x"}
    assert (
        blocks("x") == blocks([text]) == blocks([text | {"cache_control": {"type": "ephemeral"}}])
    )
    assert blocks("x") != blocks([text, text])
    assert blocks("x") != blocks([text | {"citations": [{"cited_text": "x"}]}])


@pytest.mark.parametrize(
    ("route", "block", "is_guess"),
    [
        (CLAUDE, {"type": "thinking", "thinking": "In short.", "signature": "abc"}, True),
        (CLAUDE, {"type": "web_search_tool_result", "content": [{"encrypted_content": "a"}]}, True),
        (CLAUDE, {"type": "document", "source": {"type": "file", "file_id": "f"}}, True),
        (CLAUDE, {"type": "document", "source": {"type": "text", "data": "Plain."}}, False),
        (CONVERSE, {"document": {"source": {"s3Location": {"uri": "s3://a/b"}}}}, True),
        (RESPONSES, {"type": "reasoning", "id": "rs_1", "summary": []}, True),
        (RESPONSES, {"type": "compaction", "encrypted_content": "a"}, True),
        (RESPONSES, {"type": "web_search_call", "id": "ws_1"}, True),
    ],
)
def test_a_size_that_bytes_do_not_tell_is_a_guess(route, block, is_guess):
    request = read(route, input=[block], messages=[{"role": "assistant", "content": [block]}])
    part = DIALECTS[route[0]].part(request, len(request.blocks) - 1)
    assert bool(weigh(part)[1]) == is_guess


def test_only_store_false_forbids_storing():
    found = [read(RESPONSES, store=store).forbids_storing for store in (False, True, None)]
    assert found == [True, False, False]


@pytest.mark.parametrize(
    ("profile", "model", "asked", "minutes"),
    [
        ("openai", "gpt-5.4", None, 30),
        ("openai", "gpt-4.1", "24h", 30),
        ("openai", "gpt-5.4", "in_memory", 5),
        ("openai", "gpt-4.1-mini", None, 5),
        ("openai", "gpt-4o", None, 5),
        ("openai", "gpt-5.5-pro", None, 30),
        ("azure", "gpt-5.4", None, 5),
        ("azure", "gpt-5.4", "24h", 30),
    ],
)
def test_retention(profile, model, asked, minutes):
    assert rules_for(model, profile=profile).lifetime(asked).seconds == 60 * minutes
