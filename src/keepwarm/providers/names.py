"""Which model a name means, however a gateway spells it."""

import re
from functools import lru_cache

from msgspec import Struct

Version = tuple[int, int]
NEWEST: Version = (999, 0)  # of a name with no number, such as "gemini-flash-latest"

_FAMILY_OF_WORD = {
    **{word: word for word in ("claude", "gpt", "gemini", "nova", "deepseek", "qwen", "glm")},
    **{word: word for word in ("mimo", "minimax", "kimi", "grok", "mistral", "llama", "gemma")},
    **dict.fromkeys(("codestral", "devstral", "magistral", "ministral"), "mistral"),
    **dict.fromkeys(("mixtral", "pixtral", "voxtral"), "mistral"),
    **dict.fromkeys(("qwq", "qvq"), "qwen"),
    "chatglm": "glm",
    "chatgpt": "gpt",
    "codex": "gpt",
}
_CLAUDE_LINES = ("haiku", "sonnet", "opus", "fable", "mythos")
# Bedrock's revision, Vertex's date, and the other suffixes that name a snapshot of one model.
_SNAPSHOT = (
    r"(?:-v\d:\d+|(?<=b)-\d:\d|@[\w-]+|-\d{4}-\d\d-\d\d|-\d{8}|-\d{3,4}"
    r"|-(?:preview|exp)(?:-\d\d-(?:\d\d){1,2})?|-latest)$"
)
# Lines of GPT with an API or a numbering of their own. None takes the newer cache fields.
GPT_SIDE_LINES = "audio realtime live transcribe tts image search"
# What is left of an alias that follows the newest model, such as "gpt-sol-latest".
_GPT_ALIAS_WORDS = frozenset({"openai", "gpt", "latest", "sol", "terra", "luna", "astra"})
_LONGEST = 512  # no real name is longer; this bounds the work on one that is


class Model(Struct, frozen=True):
    family: str | None  # None when the name says nothing that we know
    version: Version
    words: frozenset[str]  # "sonnet", "mini", "vl", ...
    bare: str  # lower case, without a gateway's or a region's prefix
    key: str  # equal for all spellings and snapshots of one model


def unwrap_arn(name: str) -> str:
    """The model id inside a Bedrock ARN, where it holds one; else the name as it is."""
    if name.startswith("arn:"):
        kind, _, model = name.split(":", 5)[-1].partition("/")
        if kind in ("foundation-model", "inference-profile") and model:
            return model
    return name


def identify(name: str) -> Model:
    return _identify(name.strip()[:_LONGEST])


@lru_cache(maxsize=1024)
def _identify(name: str) -> Model:
    name = unwrap_arn(name).lower()
    if name.startswith("arn:"):
        return Model(None, NEWEST, frozenset(), name, name)
    last = name.rpartition("/")[2]
    bare = re.sub(r"^(?:[a-z-]+\.)+(?=[a-z])", "", last)
    stem = bare.removesuffix("[1m]")
    if stem.startswith("ft:"):  # a fine-tune, "ft:BASE:OWNER:SUFFIX:ID"
        stem = "ft:" + stem.split(":")[1]
    if stem.startswith("claude-"):  # elsewhere a lone "-v3" is the model's own number
        stem = re.sub(r"(?<=\w-\d)-v\d\b(?!:)|(?<=sonnet)-v\d(?=@)", "", stem)
    while (shorter := re.sub(_SNAPSHOT, "", stem)) != stem and re.search(r"[\d-]", shorter):
        stem = shorter
    words = re.findall("[a-z]+", last)
    family = next((_FAMILY_OF_WORD[word] for word in words if word in _FAMILY_OF_WORD), None)
    version, key = _version(stem), stem.replace(".", "-")

    if re.match(r"o\d(?:-|$)", stem):
        family = "o"
    elif family == "gpt" and "oss" in words:
        family = "gpt-oss"
    elif family == "gpt":
        version = _gpt_version(stem, frozenset(words))
    elif family == "claude" and version != NEWEST:
        # Line and number come in either order, and a ".0" may be left out.
        key = "-".join([*re.findall("[a-z]+", stem), *map(str, version)])
    elif family is None and words and words[0] in _CLAUDE_LINES:
        family = "claude"
    return Model(family, version, frozenset(words), bare, key)


def _version(text: str) -> Version:
    number = re.search(r"(?<!\d)(\d\d?)(?![\db])(?:[.-](\d\d?)(?![\db]))?", text)
    return (int(number[1]), int(number[2] or 0)) if number else NEWEST


def _gpt_version(stem: str, words: frozenset[str]) -> Version:
    """Older models refuse the cache fields of GPT-5.6, so a name has to show that it is newer."""
    if "daybreak" in words:  # GPT-5.6 with other safeguards
        return (5, 6) if (version := _version(stem)) == NEWEST else version
    if "latest" in words and words <= _GPT_ALIAS_WORDS:
        return NEWEST
    # A number elsewhere is a deployment's or a side line's own: "eu-7-gpt-4o", "gpt-audio-1.5".
    numbered = re.search(r"gpt[-_]?(\d.*)", stem)
    version = _version(numbered[1].replace("_", "-")) if numbered else NEWEST
    if version == NEWEST:
        return (4, 1) if "codex" in words else (5, 0)
    if version[0] >= 30:  # Azure's spelling, without the point
        version = divmod(version[0], 10)
    return version if words.isdisjoint(GPT_SIDE_LINES.split()) else min(version, (5, 4))
