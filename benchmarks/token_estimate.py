"""The token estimator against the counts that providers reported in the recordings.

Run with `python -m benchmarks.token_estimate`.
"""

import json
import logging
import statistics
from collections import defaultdict
from itertools import groupby

from keepwarm import Engine
from tests.support.data import recorded, reply_bytes

# Requests with these hold text that the provider adds, stores or fetches, or media.
UNSEEN = (
    "base64", '"bytes"', "inlineData", "inline_data", "image_url", "file_id", "fileData",
    "previous_response_id", "cachedContent", '"conversation"', "web_search", "web_fetch",
    "code_execution", "code_interpreter", "mcp", "file_url", '"type": "url"',
)  # fmt: skip


def errors():
    """(family, whether it is a recording's first call, relative error), for 500 tokens and up."""
    for _, exchanges in groupby(recorded(), key=lambda exchange: exchange["recording"]):
        engine = Engine()
        for number, exchange in enumerate(exchanges):
            body = json.dumps(exchange["request"])
            call = engine.prepare(exchange["url"], {}, body.encode())
            call.start(exchange["status"], {})
            call.feed(reply_bytes(exchange))
            record = call.finish()
            if not record.usage or record.flags or record.usage.total_input < 500:
                continue
            if not any(sign in body for sign in UNSEEN):
                family = next(
                    (f for f in ("claude", "gpt", "gemini") if f in record.model), "other"
                )
                yield family, number == 0, record.estimated_input / record.usage.total_input - 1


def main():
    logging.disable()
    groups = defaultdict(list)
    for family, first, error in errors():
        for name in (family, "all"):
            groups[name, "first" if first else "later"].append(abs(error))
    print("family  call   calls  median  90th percentile")
    for (family, call), found in sorted(groups.items()):
        median, high = statistics.median(found), statistics.quantiles(found, n=10)[-1]
        print(f"{family:<7} {call:<6} {len(found):>5} {median:>7.0%} {high:>16.0%}")


if __name__ == "__main__":
    main()
