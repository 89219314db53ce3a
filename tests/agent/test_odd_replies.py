"""Replies that are cut short, refused or malformed, and content other than text."""

import base64
import json
from contextlib import ExitStack

import anthropic
import openai
import pytest
from google.genai import types

from keepwarm import Conversation, KeepwarmError, Prompt
from keepwarm.simulator import Simulator, ToolCall
from tests.agent.rig import MODELS, connect, converse_with, extends, make_prompt, tool
from tests.agent.test_conversation import reply, turn, use

PNG = b"\x89PNG\xff\xfe\xfd" * 9
BASE64 = base64.b64encode(PNG).decode()
DATA_URL = f"data:image/png;base64,{BASE64}"
IMAGES = {
    "anthropic": {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": BASE64},
    },
    "converse": {"image": {"format": "png", "source": {"bytes": PNG}}},
    "openai-chat": {"type": "image_url", "image_url": {"url": DATA_URL}},
    "openai-responses": {"type": "input_image", "image_url": DATA_URL},
    "gemini": types.Part.from_bytes(data=PNG, mime_type="image/png"),
}


def chat_reply(stop="stop", **message):
    return {"choices": [{"message": message, "finish_reason": stop}]}


def responses_reply(status, **part):
    return {"status": status, "output": [{"type": "message", "content": [part]}]}


def converse_reply(stop):
    return {"output": {"message": {"content": [{"text": "So"}]}}, "stopReason": stop}


def gemini_reply(stop, text="So"):
    candidate = {"content": {"parts": [{"text": text}]}, "finish_reason": stop}
    return types.GenerateContentResponse(candidates=[candidate])


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("claude", reply("So") | {"stop_reason": "max_tokens"}),
        ("claude", reply("So") | {"stop_reason": "refusal"}),
        ("converse", converse_reply("max_tokens")),
        ("converse", converse_reply("guardrail_intervened")),
        ("chat", chat_reply("length", content="So")),
        ("chat", chat_reply(refusal="So")),
        ("responses", responses_reply("incomplete", text="So")),
        ("responses", responses_reply("completed", refusal="So")),
        ("gemini", gemini_reply("MAX_TOKENS")),
    ],
)
def test_a_cut_or_refused_reply_is_a_turn_but_no_summary(name, answer):
    chat = converse_with(name)
    chat.say("Hi.")
    assert chat.add(answer) == "So"
    saved = chat.dumps()
    with pytest.raises(KeepwarmError, match="history was kept"):
        chat.compact(answer)
    assert chat.dumps() == saved


def test_a_failed_summary_is_not_bought_again_on_every_turn():
    asked = []
    answer = reply("Let me look first.", use("look"))
    chat = converse_with("claude", compact_at=1000, summarize=lambda r: asked.append(r) or answer)
    tries = []
    for tokens in 100, 1000, 1100, 1300, 1400:
        turn(chat, "Go.", tokens=tokens)
        tries.append(len(asked))
    assert (tries, chat.compactions) == ([0, 0, 1, 1, 2], 0)


def test_a_call_that_was_cut_short_is_not_run():
    chat = converse_with("claude")
    chat.say("Hi.")
    chat.add(reply(use("look"), use("book", "b", item_id="1")) | {"stop_reason": "max_tokens"})
    assert [call.name for call in chat.tool_calls] == ["look"]
    chat.add_result("a", "Seen.")
    assert "cut short" in chat.request()["messages"][-1]["content"][1]["content"]


def test_a_paused_turn_goes_on():
    chat = converse_with("claude")
    chat.say("Hi.")
    chat.add(reply("Searching.") | {"stop_reason": "pause_turn"})
    assert chat.needs_reply
    assert chat.request()["messages"][-1]["role"] == "assistant"
    chat.add(reply("Found."))
    assert not chat.needs_reply


def test_a_blocked_message_can_be_taken_back():
    chat = converse_with("gemini")
    chat.remember("Likes tea.")
    chat.say("Forbidden.")
    chat.request()
    with pytest.raises(KeepwarmError, match=r"blocked the prompt \(SAFETY\)"):
        chat.add(types.GenerateContentResponse(prompt_feedback={"block_reason": "SAFETY"}))
    chat.retract()
    assert not chat.needs_reply
    chat.say("Allowed.")
    text = repr(chat.request())
    assert [word in text for word in ("Forbidden", "Allowed", "Likes tea")] == [False, True, True]


def test_half_a_surrogate_pair_loses_nothing():
    half = "Hi \ud83d"
    claude = reply(half, use("look", **{half: half}))
    for name, answer in [
        ("claude", claude),
        ("claude", anthropic.types.Message.construct(**claude)),
        ("chat", openai.types.chat.ChatCompletion.construct(**chat_reply(content=half))),
        ("gemini", gemini_reply("STOP", half)),
    ]:
        chat = converse_with(name, make_prompt().add(half, half))
        chat.activate_skill(half, half)
        chat.say("Hi.")
        assert chat.add(answer) == "Hi ?"
        for call in chat.tool_calls:
            chat.add_result(call, {"file": half})
        assert Conversation.loads(chat.dumps(), chat.prompt).request() == chat.request()


def test_a_failed_save_names_the_users_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing.chat\.json"):
        converse_with("claude").save(tmp_path / "missing" / "chat.json")


@pytest.mark.parametrize("profile", ["openai", "azure", "openrouter"])
def test_only_openai_is_sent_additional_tools(profile):
    chat = converse_with("responses-marked", profile=profile)
    chat.say("Will it rain?")
    assert "weather" in chat.offered_tools
    assert ("additional_tools" in repr(chat.request())) == (profile == "openai")


@pytest.mark.parametrize("name", ["gemini", "claude"])
def test_a_gemini_declaration_keeps_its_schema(name):
    fields = tool("look")
    fields["parameters_json_schema"] = fields.pop("input_schema")
    expected = converse_with(name, Prompt([tool("look")])).request()
    for shape in fields, types.FunctionDeclaration(**fields):
        assert converse_with(name, Prompt([shape])).request() == expected


@pytest.mark.parametrize("name", MODELS)
def test_images_through_parallel_calls_saving_and_a_compaction(name):
    seen, image = [], IMAGES[MODELS[name][1]]
    script = iter([[ToolCall("look", {}), ToolCall("book", {})], "Seen.", "The gist.", "Done."])
    simulator = Simulator(reply=lambda request: seen.append(json.dumps(request)) or next(script))
    with simulator.serve() as url, ExitStack() as stack:
        send, chat = connect(name, url, stack), converse_with(name)
        chat.say("What is this?", attachments=[image])
        chat.add(send(first := chat.request()))
        for call in chat.tool_calls:
            chat.add_result(call, "A photo.", attachments=[image])
        chat.remember("喜欢靠窗座位")
        chat = Conversation.loads(chat.dumps(), make_prompt())
        chat.add(send(second := chat.request()))
        chat.say("And this?", attachments=[image])
        chat.compact(send(chat.compaction_request()))
        assert chat.add(send(chat.request())) == "Done."
    assert extends(second, first)
    assert simulator.bills[1].cache_read > 0.9 * simulator.bills[0].total_input
    spellings = {BASE64, base64.urlsafe_b64encode(PNG).decode()}
    assert [sum(map(body.count, spellings)) for body in seen] == [1, 3, 3, 1]
    with pytest.raises(KeepwarmError, match="list of the dialect's content blocks"):
        chat.say("Look.", attachments="photo.png")


def test_geminis_own_schema_becomes_json_schema():
    schema = {
        "type": "object",
        "properties": {"a_b": {"type": "array", "items": {"type": "string"}}},
    }
    chat = converse_with("claude", Prompt([types.FunctionDeclaration(name="a", parameters=schema)]))
    assert chat.request()["tools"][0]["input_schema"] == schema


def test_geminis_own_tools_are_sent():
    for shape in {"google_search": {}}, types.Tool(google_search={}):
        config = converse_with("gemini", Prompt([shape])).request()["config"]
        assert types.GenerateContentConfig(**config).tools == [types.Tool(google_search={})]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda chat: chat.add(reply("Fine.")), "added already"),
        (lambda chat: Conversation("Be brief.", "gpt-5"), "must be a Prompt"),
        (lambda chat: Conversation(Prompt(), None), "model's name"),
        (lambda chat: converse_with("chat", timezone=8), "time zone"),
    ],
)
def test_misuse_is_named(mistake, message):
    turn(chat := converse_with("claude"), "Hi.")
    with pytest.raises(KeepwarmError, match=message):
        mistake(chat)
