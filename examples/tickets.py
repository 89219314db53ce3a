"""Traffic for docs/adopt.md: 20 made-up support tickets, of four calls each.

    python examples/tickets.py LABEL

It calls the simulator at ANTHROPIC_BASE_URL, and needs `pip install anthropic`.
"""

import os
import sys
from urllib.parse import urlsplit

import anthropic

import keepwarm

RULES = "You help the customers of a bicycle shop.\n" + "\n".join(
    f"Parts in group {n} can be returned within {10 + n % 20} days if they are unused."
    for n in range(1, 101)
)


def main(label):
    url = os.environ.get("ANTHROPIC_BASE_URL", "")
    if urlsplit(url).hostname not in ("127.0.0.1", "localhost"):
        sys.exit("This makes 80 calls, so point ANTHROPIC_BASE_URL at the simulator.")
    client = keepwarm.wrap(anthropic.Anthropic(base_url=url, api_key="dummy"), label=label)
    for ticket in range(20):
        messages = []
        for turn in range(4):
            parts = " ".join(f"Part {ticket}-{turn}-{n} does not fit." for n in range(30))
            messages.append({"role": "user", "content": f"Ticket {label}-{ticket}. {parts}"})
            reply = client.messages.create(
                model="claude-sonnet-4-6", max_tokens=200, system=RULES, messages=messages
            )
            messages.append({"role": "assistant", "content": reply.content[0].text})


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
