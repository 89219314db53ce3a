"""Each model family's cache rules on its maker's own API. `profiles.py` has the sources."""

from collections.abc import Iterable
from typing import Any

from keepwarm.providers.names import Model, Version
from keepwarm.providers.rules import Control, DialectName, Lifetime, Routing, TokenRates


class Case:
    """Values of `Rules` fields, and the models and dialects that they hold for.

    `family`, `word` and `on` (dialects) each list alternatives, separated by spaces. Later cases
    win, and `since` has no end, so a model newer than any here gets its family's newest rules.
    """

    __slots__ = ("before", "dialects", "families", "rules", "since", "words")

    def __init__(
        self,
        family: str = "",
        word: str = "",
        *,
        since: Version = (0, 0),
        before: Version | None = None,
        on: str = "",
        **rules: Any,
    ) -> None:
        self.families, self.words, self.dialects = family.split(), word.split(), on.split()
        self.since, self.before, self.rules = since, before, rules

    def holds(self, model: Model, dialect: DialectName) -> bool:
        return (
            (not self.families or model.family in self.families)
            and (not self.words or not model.words.isdisjoint(self.words))
            and (not self.dialects or dialect in self.dialects)
            and model.version >= self.since
            and (self.before is None or model.version < self.before)
        )


def apply(cases: Iterable[Case], model: Model, dialect: DialectName) -> dict[str, Any]:
    return {k: v for case in cases if case.holds(model, dialect) for k, v in case.rules.items()}


PAID_5M = Lifetime("5m", 300, 1.25)
PAID_30M = Lifetime("30m", 1800, 1.25)
PAID_1H = Lifetime("1h", 3600, 2.0)
PAID_12H = Lifetime("12h", 43200, 2.5)
FREE_5M = Lifetime("5m", 300, 1.0)
FREE_30M = Lifetime("30m", 1800, 1.0)
# 24 hours is the most that it is kept. OpenAI's guide gives 30 minutes as the usual time.
FREE_24H = Lifetime("24h", 1800, 1.0)
IN_MEMORY = Lifetime("in_memory", 300, 1.0)
LIFETIME_NAMES = ("5m", "30m", "1h", "12h", "24h")

# These APIs do not document `prompt_cache_key`, and a gateway may pass it straight on to them.
KEYLESS = frozenset({"deepseek", "qwen", "glm", "mimo", "minimax"})


# What belongs to the model, whoever serves it. Token rates are fitted to recorded traffic.
TRAITS = (
    Case("claude", tokens=TokenRates(3.8, 3.7, 320, 8)),
    Case("claude", since=(4, 5), tokens=TokenRates(4.4, 3.4, 500, 8)),
    Case("claude", since=(4, 7), tokens=TokenRates(2.9, 2.0, 650, 8)),
    Case("claude", since=(4, 8), tokens=TokenRates(2.9, 2.35, 365, 8)),
    Case("claude", "fable mythos", since=(5, 1), binds_thinking=True),
    Case("claude", since=(5, 5), binds_thinking=True),
    Case("claude", before=(4, 5), drops_thinking=True),
    Case("claude", "sonnet", before=(4, 6), drops_thinking=True),
    Case("claude", "haiku", drops_thinking=True),
    Case("claude", before=(3, 0), native_tools=False),
    Case("gpt o", tokens=TokenRates(4.3, 7.75, 5, 7)),
    Case("gpt", since=(5, 0), tokens=TokenRates(4.55, 9.5, 5, 7)),
    Case("gpt", since=(5, 0), on="openai-chat", tokens=TokenRates(4.55, 9.5, 90, 7)),
    Case("o", "mini preview", before=(2, 0), native_tools=False),
    Case("gpt-oss", tokens=TokenRates(4.3, 7.75, 90, 7)),
    Case("gemini", tokens=TokenRates(4.3, 4.3, 0, 1)),
    Case("nova", tokens=TokenRates(4.5, 4.2, 365)),
    Case("deepseek", tokens=TokenRates(4.7, 3.5, 205)),
    Case("mistral", tokens=TokenRates(4.4, 2.9)),
    Case("qwen", tokens=TokenRates(4.6, 3.4, 85)),
    Case("glm", tokens=TokenRates(4.0, 3.5, 85)),
    Case("grok", tokens=TokenRates(4.0, 2.8, 165, 190)),
    # The least in each family, as genai-prices lists them. Above 200,000, some charge more.
    Case("deepseek", context=64_000),
    Case("gpt o gpt-oss nova kimi", context=128_000),
    Case("grok", since=(3, 0), context=128_000),
    Case("claude gemini", context=200_000),
)

# How the maker's cache works. It carries over only to the profiles that list the family.
CACHES = (
    Case("claude", control=Control.MARKERS, lifetimes=(PAID_5M, PAID_1H)),
    Case("claude", before=(3, 0), control=Control.NONE),
    Case("claude", "haiku", minimum=2048),
    Case("claude", "haiku opus", since=(4, 5), minimum=4096),
    Case("claude", "opus", since=(4, 7), minimum=2048),
    Case("claude", "opus", since=(4, 8), minimum=1024),
    Case("claude", "opus fable mythos", since=(5, 0), minimum=512),
    Case("claude", since=(5, 5), minimum=512, read=0.05),
    Case("claude", "haiku", read=0.1),
    Case("claude", "fable mythos", since=(5, 1), read=0.025),
    Case("claude", "preview", minimum=2048),  # Mythos Preview
    Case("claude", since=(4, 5), on="anthropic", deferred_tools=True),
    Case("claude", "opus fable mythos", since=(4, 8), on="anthropic", system_messages=True),
    Case("claude", since=(5, 5), on="anthropic", system_messages=True),
    #
    Case("gpt o", routing=Routing.PREFIX_KEY, step=128, read=0.5),
    Case("gpt", since=(4, 1), read=0.25),
    Case("o", since=(3, 0), read=0.25),
    Case("o", "mini", before=(4, 0), read=0.5),
    Case("gpt", before=(4, 0), control=Control.NONE, routing=Routing.NONE),
    Case("gpt", since=(5, 0), read=0.1),
    Case("gpt", since=(5, 5), lifetimes=(FREE_30M,), step=2048),
    # From here a key only separates caches, on OpenAI's own API.
    Case("gpt", since=(5, 6), control=Control.BREAKPOINTS, routing=Routing.NONE, step=1),
    Case("gpt", since=(5, 6), lifetimes=(PAID_30M,), marks_tools=False),
    Case("gpt", since=(5, 6), on="openai-responses", lifetimes=(PAID_30M, PAID_12H)),
    Case("gpt", since=(6, 1), read=0.05),
    Case("gpt", since=(6, 2), on="openai-responses", caches_instructions=False),
    #
    Case("gemini", before=(2, 5), control=Control.NONE, read=0.25),
    Case("gemini", since=(2, 5), minimum=2048),
    Case("gemini", since=(3, 0), minimum=4096),
    Case("gemini", since=(4, 0), read=0.05),
    Case("gemini", "latest", read=0.1),  # these aliases still lead to 3.x
    #
    Case("nova", read=0.25, marks_tools=False, tool_choice_precedes_system=True),
    Case("nova", "micro lite pro premier", on="converse", control=Control.MARKERS),
    #
    Case("deepseek", minimum=128, step=128, read=0.02, lifetimes=(Lifetime("2h", 7200, 1.0),)),
    Case("deepseek", "pro", read=0.033),
    Case("deepseek", before=(4, 0), read=0.25),
    #
    Case("qwen", step=16, read=0.2),
    Case("glm", minimum=512, read=0.2),
    Case("mimo", read=0.02),
    Case("mimo", "pro", read=0.008),
    #
    Case("minimax", minimum=512),
    Case("minimax", "highspeed", before=(2, 7), read=0.05),
    Case("minimax", since=(2, 7), read=0.2),
    Case("minimax", "highspeed", since=(2, 7), read=0.1),
    Case("minimax", since=(3, 1), read=0.1),
    Case("minimax", since=(4, 0), read=0.0625),
    #
    Case("kimi", minimum=256, read=0.25),
    Case("kimi", "turbo", read=0.13),
    Case("kimi", since=(2, 5), read=0.167),
    Case("kimi", since=(2, 7), read=0.2),
    Case("kimi", since=(3, 0), read=0.1),
    Case("kimi", "highspeed", since=(3, 1), read=0.05),
    Case("kimi", "flash", since=(3, 2), read=0.02),
    #
    Case("grok", minimum=64, step=64, read=0.25),
    Case("grok", since=(4, 3), read=0.16),
    Case("grok", since=(4, 5), read=0.15),
    Case("grok", since=(4, 6), read=0.25),
    Case("grok", since=(4, 20), before=(4, 21), read=0.16),  # 4.20 came before 4.3
    Case("grok", "build", read=0.2),
    Case("grok", "code", read=0.1),
    #
    Case("mistral", minimum=64, step=16),
)
