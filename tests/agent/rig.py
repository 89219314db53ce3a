"""A conversation's surroundings: tools, a prompt, and real SDKs on a loopback URL."""

from contextlib import closing

import anthropic
import boto3
import openai
from google import genai

import keepwarm

# A model, its dialect, and the profile that serves it.
MODELS = {
    "claude": ("claude-sonnet-4-6", "anthropic", "anthropic"),
    "claude-bound": ("claude-sonnet-5-5", "anthropic", "anthropic"),
    "converse": ("us.anthropic.claude-sonnet-5-5", "converse", "bedrock"),
    "chat": ("gpt-4o", "openai-chat", "openai"),
    "chat-marked": ("gpt-5.6", "openai-chat", "openai"),
    "responses": ("gpt-5", "openai-responses", "openai"),
    "responses-marked": ("gpt-6.2", "openai-responses", "openai"),
    "gemini": ("gemini-2.5-flash", "gemini", "gemini"),
}
RULES = "Follow the airline's rules on refunds, baggage and seats. " * 300


def tool(name, description="Does its job."):
    schema = {"type": "object", "properties": {"item_id": {"type": "string"}}}
    return {"name": name, "description": description, "input_schema": schema}


ON_DEMAND = [
    tool("weather", "Forecast rain and sunshine."),
    tool("refund", "Repay money for a ticket."),
    tool("translate", "Turn French into German."),
]


def make_prompt():
    prompt = keepwarm.Prompt([tool("look"), tool("book")], on_demand=ON_DEMAND)
    return prompt.add("rules", RULES).add("fleet", "Twelve aircraft.", layer="project")


def converse_with(name, prompt=None, **options):
    model, dialect, _ = MODELS[name]
    return keepwarm.Conversation(prompt or make_prompt(), model, dialect=dialect, **options)


def connect(name, url, stack, *, wrapped=True):
    """A function from `request()` to the SDK's reply."""
    _, dialect, profile = MODELS[name]
    if dialect == "anthropic":
        client = anthropic.Anthropic(base_url=url, api_key="dummy", max_retries=0)
    elif dialect == "converse":
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
        client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)
    elif dialect == "gemini":
        client = genai.Client(api_key="dummy", http_options={"base_url": url})
    else:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="dummy", max_retries=0)
    stack.enter_context(closing(client))
    if wrapped:
        providers = {"mock": {"base_url": url, "profile": profile}}
        client = keepwarm.wrap(
            client, settings=keepwarm.Settings(ledger="off", providers=providers)
        )
    thinking = {"thinking": {"type": "adaptive"}}
    return {
        "anthropic": lambda r: client.messages.create(**r, max_tokens=99, **thinking),
        "converse": lambda r: client.converse(**r, additionalModelRequestFields=thinking),
        "gemini": lambda r: client.models.generate_content(**r),
        "openai-chat": lambda r: client.chat.completions.create(**r),
        "openai-responses": lambda r: client.responses.create(**r),
    }[dialect]


def split(request):
    """What precedes the messages, and the messages."""
    key = next(key for key in ("messages", "input", "contents") if key in request)
    return {k: v for k, v in request.items() if k not in (key, "extra_headers")}, request[key]


def extends(later, earlier):
    (head, messages), (old_head, old) = split(later), split(earlier)
    return repr((head, messages[: len(old)])) == repr((old_head, old)) and len(messages) > len(old)
