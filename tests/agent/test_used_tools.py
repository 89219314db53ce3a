from keepwarm import Conversation, Prompt
from keepwarm.agent.context import KEPT_TOOLS

NAMES = [f"tool{number:02}" for number in range(KEPT_TOOLS + 2)]
PROMPT = Prompt(on_demand=[{"name": name, "input_schema": {"type": "object"}} for name in NAMES])


def compacted_after(names):
    chat = Conversation(PROMPT, model="claude-sonnet-4-6", tools_per_turn=0)
    chat.say("Go.")
    for index, name in enumerate(names):
        call = {"type": "tool_use", "id": f"c{index}", "name": "call_tool"}
        chat.add({"content": [call | {"input": {"name": name, "arguments": {}}}]})
        chat.add_result(f"c{index}", "done")
    chat.compact("Some work was done.")
    return chat


def test_a_used_tool_outlives_a_compaction_and_a_restart():
    chat = Conversation.loads(compacted_after(["tool03"]).dumps(), PROMPT)
    assert chat.offered_tools == ["tool03"]
    assert "tool03" in str(chat.request()["messages"])


def test_only_the_latest_used_are_kept():
    chat = compacted_after([*NAMES[:-1], NAMES[0], NAMES[-1]])
    assert chat.offered_tools == [NAMES[0], *NAMES[3:]]
