"""A small agent with tools, whose every request extends the cached one before it.

    python examples/agent.py            # simulated: no key, no network
    python examples/agent.py --real     # billed calls to Claude, with ANTHROPIC_API_KEY

It needs `pip install anthropic`.
"""

import argparse

import anthropic

import keepwarm
from keepwarm.simulator import Simulator, ToolCall

MODEL = "claude-sonnet-4-6"
MOST_STEPS = 10  # calls for one question

# A real agent's instructions are long, and Claude caches nothing under 1,024 tokens.
RULES = "You help the customers of a bicycle shop. Check an order before you refund it.\n"
RULES += "\n".join(
    f"Parts in group {n} can be returned within {10 + n % 20} days if they are unused."
    for n in range(1, 101)
)
ORDERS = {"A17": {"part": "chain", "group": 4, "days_old": 3, "refunded": False}}
QUESTIONS = ["Can I return order A17? It is unused.", "Please refund it."]


def read_order(order):
    """Look up an order by its number."""
    return ORDERS[order]


def refund(order):
    """Refund an order in full."""
    ORDERS[order]["refunded"] = True
    return "Refunded."


TOOLS = {tool.__name__: tool for tool in (read_order, refund)}
SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}


def answer(client, chat, question):
    """The agent's loop: call the model and run its tools, until it has no more to run."""
    chat.say(question)
    for _ in range(MOST_STEPS):
        text = chat.add(client.messages.create(**chat.request(), max_tokens=1024))
        for call in chat.tool_calls:
            print(f"  tool: {call.name}({call.arguments})")
            try:
                chat.add_result(call, TOOLS[call.name](**call.arguments))
            except (KeyError, TypeError) as error:  # the model can put these right
                chat.add_result(call, repr(error), error=True)
        if not chat.needs_reply:
            return text
    raise RuntimeError(f"No answer after {MOST_STEPS} calls.")


def run(client):
    prompt = keepwarm.Prompt(
        tools=[
            {"name": name, "description": tool.__doc__, "input_schema": SCHEMA}
            for name, tool in TOOLS.items()
        ]
    )
    prompt.add("rules", RULES)
    # What changes travels with the newest turn, so the cached prefix stays as it is.
    prompt.add("refunds", refunds_so_far, volatile=True)
    chat = keepwarm.Conversation(prompt, model=MODEL)

    keepwarm.subscribe(show_usage)
    for question in QUESTIONS:
        print(f"Customer: {question}")
        print(f"Agent: {answer(client, chat, question)}")
        chat.remember("The customer likes short answers.")  # appended too: no miss


def refunds_so_far():
    return f"Refunds today: {sum(order['refunded'] for order in ORDERS.values())}"


def show_usage(event):
    if event.type == "token_usage" and (usage := event.record.usage):
        label = "simulated call" if event.record.simulated else "call"
        print(f"  {label}: {usage.cache_read:,} of {usage.total_input:,} tokens from the cache")


def simulated_client():
    """The real SDK, answered in this process by a simulator that follows a script."""
    script = iter(
        [
            ToolCall("read_order", {"order": "A17"}),
            "Yes. It is 3 days old, and you have 14.",
            ToolCall("refund", {"order": "A17"}),
            "Done. The refund is on its way.",
        ]
    )
    transport = Simulator(reply=lambda request: next(script)).transport()
    client = anthropic.Anthropic(
        base_url="http://127.0.0.1",
        api_key="dummy",
        http_client=anthropic.DefaultHttpxClient(transport=transport, trust_env=False),
    )
    return keepwarm.wrap(client, settings=keepwarm.Settings(ledger="off", shared_state="off"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A small agent with tools.")
    parser.add_argument("--real", action="store_true", help="make billed calls to Claude")
    run(keepwarm.wrap(anthropic.Anthropic()) if parser.parse_args().real else simulated_client())
