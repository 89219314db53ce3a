"""The hosts that keepwarm knows: their addresses, and how they differ from a model's maker."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.providers.families import (
    FREE_5M,
    FREE_24H,
    FREE_30M,
    IN_MEMORY,
    PAID_1H,
    PAID_5M,
    PAID_30M,
    Case,
)
from keepwarm.providers.names import GPT_SIDE_LINES
from keepwarm.providers.rules import Control, DialectName, Lifetime, Routing


class Profile(Struct, frozen=True, kw_only=True):
    name: str
    aliases: tuple[str, ...] = ()
    variant_of: str | None = None  # the same service, at an address where prices differ
    base_url: str | None = None  # None where each account or region has its own
    hosts: tuple[str, ...] = ()  # "*" stands for any text
    port: int | None = None  # a local server's default, where it is distinctive
    dialect: DialectName = "openai-chat"  # the usual one
    families: tuple[str, ...] = ()  # those whose maker's cache rules hold here
    assumes: str | None = None  # the family of an unknown name, where only one is served
    cases: tuple[Case, ...] = ()  # applied after the family's
    price_tables: tuple[str, ...] = ()  # providers in genai-prices, in order; none: unpriced
    is_gateway: bool = False  # it passes calls on to their models' makers, at the makers' prices
    sources: tuple[str, ...]
    checked: str = "2026-12-31"

    @property
    def is_local(self) -> bool:
        return (self.base_url or "").startswith("http://localhost")


_CHAT = "openai-chat"
_OPENAI = "openai-chat openai-responses"
_STREAM_USAGE = Case(on=_CHAT, asks_stream_usage=True)
_GPT_WITHOUT_BREAKPOINTS = Case("gpt", since=(5, 6), control=Control.AUTOMATIC)
_GPT_30M_ONLY = Case("gpt", since=(5, 6), lifetimes=(PAID_30M,))
# Before GPT-5.6 the key only picks the machine, but another machine has another cache.
_KEY_SEPARATES = Case("gpt o", key_separates=True)
_NO_KEY = Case(routing=Routing.NONE)
_CLAUDE_UNMARKED = Case("claude", on=_OPENAI, control=Control.AUTOMATIC, lifetimes=(PAID_5M,))
_CLAUDE_UNMARKED_ON_RESPONSES = Case(
    "claude", on="openai-responses", control=Control.AUTOMATIC, lifetimes=(PAID_5M,)
)
_AGENT_SESSIONS = ("x-session-affinity", "x-claude-code-session-id", "session-id", "session_id")
_CLAUDE_DOCS = "https://platform.claude.com/docs/en/build-with-claude/prompt-caching"
_GEMINI_DOCS = "https://ai.google.dev/gemini-api/docs/caching"
_PRICES = "genai-prices 0.4.2"


def _extended_retention(usual: Lifetime, other: Lifetime) -> tuple[Case, ...]:
    """The models on which a request chooses its retention. From GPT-5.5 it is always 24h."""
    listed: dict[str, Any] = {"lifetimes": (usual,), "retention": other}
    unlisted = f"mini nano pro chat {GPT_SIDE_LINES}"
    return (
        Case("gpt", since=(4, 1), before=(4, 2), **listed),
        Case("gpt", since=(5, 0), before=(5, 5), **listed),
        Case("gpt", unlisted, before=(5, 5), lifetimes=(FREE_5M,), retention=None),
        Case("gpt", "chat codex", since=(5, 1), before=(5, 2), **listed),
    )


def _gateway(name: str, *cases: Case, **fields: Any) -> Profile:
    """What holds for any gateway, and then its own `cases`."""
    usual = (
        Case(input_count_varies=True, system_messages=False, deferred_tools=False),
        # On the way from Chat a marker may lose its lifetime, and the reply would not show it.
        Case("claude", on=_CHAT, lifetimes=(PAID_5M,)),
        _CLAUDE_UNMARKED_ON_RESPONSES,
        _GPT_WITHOUT_BREAKPOINTS,
        _GPT_30M_ONLY,
    )
    return Profile(
        name=name,
        families=("claude", "gpt", "o", "gemini"),
        cases=(*usual, *cases),
        price_tables=("openai", "anthropic", "google"),
        is_gateway=True,
        **fields,
    )


def _pinned_by(header: str, *others: str) -> Case:
    """The header that keeps a conversation on one upstream, and the others that the host reads."""
    return Case(routing=Routing.SESSION_HEADER, session_header=header, other_session_headers=others)


_VERTEX = Profile(
    name="vertex",
    aliases=("vertex-ai",),
    base_url="https://aiplatform.googleapis.com",
    hosts=(
        "aiplatform.googleapis.com",
        "*-aiplatform.googleapis.com",
        "aiplatform.*.rep.googleapis.com",
    ),
    dialect="gemini",
    families=("claude", "gemini"),
    cases=(Case("claude", before=(4, 0), lifetimes=(PAID_5M,)), _CLAUDE_UNMARKED),
    price_tables=("google", "anthropic"),
    sources=(_CLAUDE_DOCS, _GEMINI_DOCS, "anthropic 2.25.0", "google-genai 3.12.0"),
)
_DEEPSEEK = Profile(
    name="deepseek",
    base_url="https://api.deepseek.com",
    hosts=("api.deepseek.com",),
    families=("deepseek",),
    assumes="deepseek",
    price_tables=("deepseek",),
    sources=("https://api-docs.deepseek.com/guides/kv_cache",),
)
_GLM = Profile(
    name="glm",
    aliases=("zai",),
    base_url="https://api.z.ai/api/paas/v4",
    hosts=("api.z.ai",),
    families=("glm",),
    assumes="glm",
    cases=(_STREAM_USAGE,),
    price_tables=("zai",),
    sources=(_PRICES,),
)
_LOCAL = Case(minimum=1, read=0.0, input_count_varies=True)  # a hit costs no compute

_ALL = (
    Profile(
        name="anthropic",
        aliases=("claude",),
        base_url="https://api.anthropic.com",
        hosts=("api.anthropic.com", "claude.googleapis.com", "aws-external-anthropic.*.api.aws"),
        dialect="anthropic",
        families=("claude",),
        cases=(
            Case("claude", on="anthropic", merges_tool_runs=True, diagnoses=True),
            Case("claude", on=_OPENAI, control=Control.NONE, lifetimes=(PAID_5M,)),
        ),
        price_tables=("anthropic",),
        sources=(_CLAUDE_DOCS, "anthropic 2.25.0"),
    ),
    Profile(
        name="bedrock",
        aliases=("aws",),
        hosts=(
            "bedrock-runtime.*.amazonaws.com",
            "bedrock-runtime-fips.*.amazonaws.com",
            "*.bedrock-runtime.*.vpce.amazonaws.com",
            "bedrock-runtime.*.api.aws",
            "bedrock-mantle.*.api.aws",
        ),
        dialect="converse",
        families=("claude", "nova", "gpt"),
        cases=(
            Case(rejections=(400, 403, 422)),  # a cache point that the model cannot take gets 403
            Case("claude", before=(4, 5), lifetimes=(PAID_5M,)),
            Case("claude", before=(3, 7), control=Control.NONE),
            Case("claude", "haiku", since=(3, 5), control=Control.MARKERS),
            Case("claude", "opus", since=(4, 7), before=(4, 8), minimum=4096),
            _CLAUDE_UNMARKED,
            _GPT_WITHOUT_BREAKPOINTS,
            _GPT_30M_ONLY,
            _NO_KEY,
            _KEY_SEPARATES,
            Case("gpt", input_count_varies=True),
            Case(
                "gpt",
                since=(5, 6),
                on="openai-responses",
                control=Control.BREAKPOINTS,
                routing=Routing.PREFIX_KEY,
            ),
        ),
        price_tables=("aws",),
        sources=(
            "https://docs.aws.amazon.com/bedrock/latest/userguide/prompt-caching.html",
            "botocore 1.45.11",
            "https://github.com/BerriAI/litellm/pull/38489",
            "https://github.com/BerriAI/litellm/issues/39210",
            "https://github.com/anomalyco/opencode/issues/47296",
        ),
    ),
    _VERTEX,
    replace(
        _VERTEX, name="vertex-regional", variant_of="vertex", aliases=(), hosts=(), base_url=None
    ),
    Profile(
        name="openai",
        base_url="https://api.openai.com/v1",
        hosts=("api.openai.com", "*.api.openai.com"),
        dialect="openai-responses",
        families=("gpt", "o"),
        cases=(
            _STREAM_USAGE,
            _KEY_SEPARATES,
            # It is the default, except for organisations with zero data retention.
            *_extended_retention(usual=FREE_30M, other=IN_MEMORY),
            Case("gpt", since=(5, 6), on="openai-responses", diagnoses=True, appended_tools=True),
        ),
        price_tables=("openai",),
        sources=("https://developers.openai.com/api/docs/guides/prompt-caching", "openai 3.76.1"),
    ),
    Profile(
        name="azure",
        aliases=("azure-openai",),
        hosts=("*.openai.azure.com", "*.services.ai.azure.com", "*.cognitiveservices.azure.com"),
        dialect="openai-responses",
        families=("gpt", "o", "claude"),
        cases=(
            _STREAM_USAGE,
            # Other makers' models on Azure may refuse fields that they do not know.
            Case("claude deepseek kimi llama mistral", asks_stream_usage=False),
            _CLAUDE_UNMARKED,
            _KEY_SEPARATES,
            Case("gpt", since=(5, 6), routing=Routing.PREFIX_KEY),
            *_extended_retention(usual=FREE_5M, other=FREE_24H),
        ),
        price_tables=("azure", "openai", "anthropic", "deepseek", "x-ai", "moonshotai"),
        sources=("https://learn.microsoft.com/en-us/azure/foundry/openai/how-to/prompt-caching",),
    ),
    Profile(
        name="gemini",
        aliases=("google",),
        base_url="https://generativelanguage.googleapis.com",
        hosts=("generativelanguage.googleapis.com",),
        dialect="gemini",
        families=("gemini",),
        price_tables=("google",),
        sources=(_GEMINI_DOCS, "google-genai 3.12.0"),
    ),
    Profile(
        name="openrouter",
        base_url="https://openrouter.ai/api/v1",
        hosts=("openrouter.ai", "*.openrouter.ai"),
        families=(
            "claude",
            "gpt",
            "o",
            "gemini",
            "deepseek",
            "qwen",
            "glm",
            "mimo",
            "minimax",
            "kimi",
            "grok",
            "mistral",
        ),
        cases=(
            _pinned_by("x-session-id"),
            Case(system_messages=False, deferred_tools=False),
            _CLAUDE_UNMARKED_ON_RESPONSES,
            Case("gpt", since=(5, 6), on="anthropic", control=Control.AUTOMATIC),
            _GPT_30M_ONLY,
        ),
        price_tables=("openrouter",),
        sources=("OpenRouter's prompt caching guide, 2026-11-22", _PRICES),
    ),
    _DEEPSEEK,
    # The same automatic cache: DeepSeek documents that this route ignores `cache_control`.
    replace(
        _DEEPSEEK,
        name="deepseek-anthropic",
        aliases=("deepseek-claude",),
        base_url="https://api.deepseek.com/anthropic",
        hosts=(),
        dialect="anthropic",
        sources=("https://api-docs.deepseek.com/guides/anthropic_api",),
    ),
    Profile(
        name="qwen",
        aliases=("dashscope",),
        base_url="https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
        hosts=("dashscope*.aliyuncs.com", "*.dashscope.aliyuncs.com", "*.maas.aliyuncs.com"),
        families=("qwen",),
        cases=(
            _STREAM_USAGE,
            Case(
                "qwen",
                on="openai-chat anthropic",
                control=Control.OPTIONAL_MARKERS,
                read=0.1,
                automatic_read=0.2,
                readable_at_end=True,
                lifetimes=(PAID_5M,),
                marks_tools=False,
            ),
        ),
        sources=("https://www.alibabacloud.com/help/en/model-studio/context-cache",),
    ),
    _GLM,
    replace(
        _GLM,
        name="glm-cn",
        variant_of="glm",
        aliases=("zhipu",),
        base_url="https://open.bigmodel.cn/api/paas/v4",
        hosts=("open.bigmodel.cn",),
        cases=(_STREAM_USAGE, Case(read=0.25)),
        price_tables=("zhipuai",),
    ),
    Profile(
        name="mimo",
        aliases=("xiaomi",),
        base_url="https://api.xiaomimimo.com/v1",
        hosts=("*.xiaomimimo.com",),
        families=("mimo",),
        assumes="mimo",
        sources=(_PRICES,),
    ),
    Profile(
        name="minimax",
        base_url="https://api.minimax.io/v1",
        hosts=("api.minimax.io", "api.minimaxi.com"),
        families=("minimax",),
        assumes="minimax",
        cases=(
            Case(
                "minimax",
                since=(2, 0),
                before=(3, 0),
                on="anthropic",
                control=Control.OPTIONAL_MARKERS,
                lifetimes=(PAID_5M,),
            ),
            # A write has one price on both speeds, though their input prices differ.
            Case(
                "minimax",
                "highspeed",
                before=(3, 0),
                on="anthropic",
                lifetimes=(Lifetime("5m", 300, 0.625),),
            ),
        ),
        price_tables=("minimax",),
        sources=(
            "https://platform.minimaxi.com/docs/api-reference/text-prompt-caching",
            "https://platform.minimaxi.com/docs/api-reference/anthropic-api-compatible-cache",
        ),
    ),
    Profile(
        name="kimi",
        aliases=("moonshot",),
        base_url="https://api.moonshot.ai/v1",
        hosts=("api.moonshot.ai", "api.moonshot.cn"),
        families=("kimi",),
        assumes="kimi",
        cases=(
            _STREAM_USAGE,
            Case(since=(3, 0), lifetimes=(FREE_5M, PAID_1H)),
            Case(on="anthropic", control=Control.REQUEST_MARKER),
        ),
        price_tables=("moonshotai",),
        sources=("Moonshot's context caching guide, 2026-11-22", _PRICES),
    ),
    Profile(
        name="xai",
        aliases=("grok", "x-ai"),
        base_url="https://api.x.ai/v1",
        hosts=("api.x.ai", "*.api.x.ai"),
        families=("grok",),
        assumes="grok",
        cases=(
            _STREAM_USAGE,
            Case(on=_CHAT, routing=Routing.SESSION_HEADER, session_header="x-grok-conv-id"),
            Case(on="openai-responses", routing=Routing.SESSION_KEY),
        ),
        price_tables=("x-ai",),
        sources=("xAI's prompt caching guide, 2026-11-22", _PRICES),
    ),
    Profile(
        name="groq",
        base_url="https://api.groq.com/openai/v1",
        hosts=("api.groq.com",),
        cases=(
            _STREAM_USAGE,
            Case(control=Control.NONE),
            Case(
                "gpt-oss",
                control=Control.AUTOMATIC,
                minimum=256,
                step=256,
                read=0.5,
                lifetimes=(Lifetime("2h", 7200, 1.0),),
            ),
        ),
        price_tables=("groq",),
        sources=("Groq's prompt caching guide, 2026-11-22", _PRICES),
    ),
    Profile(
        name="mistral",
        base_url="https://api.mistral.ai/v1",
        hosts=("api.mistral.ai", "codestral.mistral.ai"),
        families=("mistral",),
        assumes="mistral",
        cases=(Case(on=_CHAT, routing=Routing.SESSION_KEY),),
        price_tables=("mistral",),
        sources=("Mistral's prompt caching guide", _PRICES),
    ),
    Profile(
        name="ollama",
        base_url="http://localhost:11434/v1",
        port=11434,
        cases=(_LOCAL, _STREAM_USAGE),
        sources=("Ollama 0.40.13",),
    ),
    Profile(
        name="vllm",
        base_url="http://localhost:8000/v1",
        cases=(_LOCAL, _STREAM_USAGE, Case(minimum=16, step=16)),
        sources=("vLLM 0.34",),
    ),
    Profile(
        name="llama.cpp",
        aliases=("llamacpp", "llama-cpp"),
        base_url="http://localhost:9931/v1",
        port=9931,
        cases=(_LOCAL, _STREAM_USAGE),
        sources=("llama.cpp 001648d, tools/server/README.md",),
    ),
    _gateway(
        "vercel",
        _pinned_by("x-session-id", *_AGENT_SESSIONS),
        Case("claude", on=_CHAT, marks_messages=True, marks_tools=False),
        base_url="https://ai-gateway.vercel.sh/v1",
        hosts=("ai-gateway.vercel.sh",),
        sources=(
            "https://vercel.com/docs/ai-gateway/sdks-and-apis/openai-chat-completions/advanced",
            "https://vercel.com/docs/ai-gateway/models-and-providers/session-affinity",
        ),
    ),
    _gateway(
        "cloudflare",
        _NO_KEY,
        hosts=("gateway.ai.cloudflare.com", "api.cloudflare.com"),
        sources=(
            "https://developers.cloudflare.com/ai-gateway/usage/rest-api/",
            "https://github.com/withastro/flue/issues/662",
        ),
    ),
    _gateway(
        "databricks",
        _NO_KEY,
        hosts=("*.cloud.databricks.com", "*.gcp.databricks.com", "*.azuredatabricks.net"),
        sources=(
            "https://github.com/BerriAI/litellm/pull/15801",
            "https://github.com/aaif-goose/goose/pull/6320",
            _PRICES,
        ),
    ),
    _gateway(
        "litellm",
        _pinned_by("x-litellm-session-id", "x-litellm-trace-id", "x-session-id", *_AGENT_SESSIONS),
        _STREAM_USAGE,
        Case("claude", since=(4, 5), on=_CHAT, lifetimes=(PAID_5M, PAID_1H)),
        sources=("LiteLLM 1.108.22 and 1.115.1",),
    ),
    _gateway(
        "portkey",
        base_url="https://api.portkey.ai/v1",
        hosts=("api.portkey.ai",),
        sources=("@portkey-ai/gateway 1.15.2",),
    ),
    _gateway(
        "bifrost",
        _pinned_by("x-bf-session-id", "x-session-id", *_AGENT_SESSIONS),
        sources=(
            "https://docs.getbifrost.ai/providers/supported-providers/anthropic",
            "https://docs.getbifrost.ai/providers/session-affinity",
        ),
    ),
    _gateway(
        "openai-compatible",
        Case(on=_OPENAI, routing=Routing.PREFIX_KEY),
        Case("claude", routing=Routing.NONE),  # it has no use for a key, and LiteLLM refuses one
        sources=("openai 3.76.1",),
    ),
)

PROFILES = {profile.name: profile for profile in _ALL}
# By canonical name or alias.
NAMED = PROFILES | {alias: profile for profile in _ALL for alias in profile.aliases}
# The profile of each family's maker.
HOMES = {
    **{family: family for family in ("gemini", "deepseek", "qwen", "glm", "mimo", "minimax")},
    "claude": "anthropic",
    "gpt": "openai",
    "o": "openai",
    "nova": "bedrock",
    "kimi": "kimi",
    "grok": "xai",
    "mistral": "mistral",
}
