"""Model endpoints whose prompts are not read, such as embeddings. Each call still leaves a row."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from msgspec import DecodeError, Struct, json
from msgspec.structs import asdict

from keepwarm.formats.framing import Frame, Framer, WholeJson
from keepwarm.formats.openai_chat import OpenAIChat
from keepwarm.lazy import lazy

# How their paths end, with * for one segment. These report usage as Chat does.
_METERED = ("/embeddings", "(?<!/chat)/completions")
_UNMETERED = (
    # OpenAI, and those who follow it
    "/images/(generations|edits|variations)",
    "/audio/(speech|transcriptions|translations)",
    "/videos(/edits|/extensions|/*/remix)?",
    "/threads(/*)?/runs(/*/submit_tool_outputs)?",
    "/(evals/*/runs|fine_tuning/jobs|graders/run|automations/*/invocations)",
    "/realtime/(calls(/*/accept)?|transcription_sessions|(translations/)?client_secrets)",
    "/sessions(/*/(events|accept|fork))?",
    "/(decisions|rerank|ocr)",
    # Anthropic
    "/(v1/complete|dreams|deployments/*/run)",
    # Google
    ":(embedContent|batchEmbedContents|asyncBatchEmbedContent|batchGenerateContent)",
    "(?<!/count-tokens):(predict|predictLongRunning|rawPredict|streamRawPredict)",
    ":(importFile|uploadToFileSearchStore|validateReinforcementTuningReward)",
    "/(cachedContents|batchPredictionJobs|tuningJobs|tunedModels|triggers/*/executions)",
    # Bedrock
    "/(async-invoke|invoke-with-bidirectional-stream|guardrail/*/version/*/apply)",
    "/guardrail-checks/invoke",
    # Ollama
    "/api/(chat|generate|embed)",
)
_MODEL = re.compile(r"/(?:models?|deployments)/([^/:]+)[/:](?!run$)")


class _Named(Struct):
    model: str = ""


class _Embedded(Struct):
    model: Any = None
    usage: Any = None


class _Vectors(WholeJson):
    """They can be millions of numbers, so they are skipped."""

    def close(self) -> Iterator[Frame]:
        with suppress(DecodeError, RecursionError, UnicodeDecodeError):
            yield Frame(b"", asdict(json.decode(self._take(len(self.pending)), type=_Embedded)))


def _ending(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"(?:{'|'.join(patterns)})$".replace("*", "[^/]+"))


class Other(OpenAIChat):
    """It is not in `DIALECTS`, as no prompt of it is read."""

    name = "other"

    @lazy
    def _paths(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        return _ending(_METERED), _ending(_UNMETERED)

    def serves(self, path: str) -> bool:
        return any(paths.search(path) for paths in self._paths)

    def reports_usage(self, path: str) -> bool:
        return self._paths[0].search(path) is not None

    def embeds(self, path: str) -> bool:
        return path.endswith("/embeddings")

    def framer(self, path: str) -> Framer | None:
        return _Vectors() if self.embeds(path) else None

    def model_in(self, path: str) -> str | None:
        return None  # else its caching rules would be looked up, and warned of as unknown

    def model_of(self, path: str, body: bytes) -> str:
        if found := _MODEL.search(path):
            return unquote(found[1])
        try:
            return json.decode(body, type=_Named).model
        except (DecodeError, RecursionError, UnicodeDecodeError):
            return ""


OTHER = Other()
