"""Pricing rules that genai-prices' table lacks, such as tiers and regions, with their sources."""

from collections.abc import Mapping
from datetime import UTC, date, datetime
from decimal import Decimal

from keepwarm.formats.reply import Fee
from keepwarm.providers.names import NEWEST, Model

# A virtual clock, which starts near 1970, is priced as on this day.
TABLE_DATE = date(2026, 12, 31)

# Models that the table lacks, by `Model.key`, and the listed one with the same prices.
# https://platform.claude.com/docs/en/about-claude/pricing
SAME_PRICE = {"claude-mythos-5-0": "claude-fable-5", "claude-mythos-5-1": "claude-fable-5-1"}

# Outside Vertex's global endpoint, Gemini from 3 costs more from this day, except in preview.
_DEARER_GEMINI_FROM = date(2026, 7, 1)
# The table's comments give the day from which Vertex charges for writes, which no reply counts.
_GEMINI_PAID_WRITES = ("helium", "hydrogen", "neon")
_VERTEX_WRITES_FROM = date(2027, 1, 12)
_PREMIUM = Decimal("1.1")

# https://developers.openai.com/api/docs/guides/your-data. Other regions may only store data.
_OPENAI_PROCESSES_IN = ("us", "eu")
# https://developers.openai.com/api/docs/pricing#built-in-tools
_PREVIEW_WITHOUT_REASONING = Decimal(25)

# https://api-docs.deepseek.com/updates, as the table's comments quote it.
_DEEPSEEK_PEAK_HOURS = (1, 2, 3, 6, 7, 8, 9)
_DEEPSEEK_PEAKS_FROM = date(2026, 8, 17)
_DEEPSEEK_WEEKENDS_FROM = date(2026, 8, 23)
# China's public holidays are off-peak too. Each is a first day and a length, from the `holidays`
# package (0.111). China announces them a year at a time.
_CHINESE_HOLIDAYS = (
    (date(2026, 9, 25), 1),
    (date(2026, 10, 1), 7),
    (date(2027, 1, 1), 1),
    (date(2027, 2, 5), 8),
    (date(2027, 4, 5), 1),
    (date(2027, 5, 1), 5),
    (date(2027, 6, 9), 1),
    (date(2027, 9, 15), 1),
    (date(2027, 10, 1), 7),
)

# From December 2026 the Gemini API sends these to newer models, and the table has those prices.
# Its comments say that Vertex is unaffected.
_REROUTED_GEMINI = ("gemini-2.5-pro", "gemini-2.5-flash")
_BEFORE_REROUTING = datetime(2026, 11, 30, tzinfo=UTC)

# https://platform.claude.com/docs/en/about-claude/pricing#batch-processing (cache rates too),
# https://developers.openai.com/api/docs/guides/batch,
# https://learn.microsoft.com/azure/ai-foundry/openai/how-to/batch, and Bedrock's page below.
_HALF_PRICE_BATCHES = ("anthropic", "openai", "azure", "bedrock")
# https://aws.amazon.com/bedrock/pricing/, 2026, in footnotes that Claude's and GPT's tables lack.
_BEDROCK_TIERS = {"priority": Decimal("1.75"), "flex": Decimal("0.5")}
# https://ai.google.dev/gemini-api/docs/optimization, the table's comments, and LiteLLM 1.115.1.
_GEMINI_TIERS = {"priority": Decimal("1.8"), "flex": Decimal("0.5")}


def listed_as_of(profile: str, model_id: str, when: datetime) -> datetime:
    """The moment whose listed prices apply to a call made at `when`."""
    spared = profile in ("vertex", "vertex-regional") and model_id in _REROUTED_GEMINI
    return min(when, _BEFORE_REROUTING) if spared else when


def listed_tier(profile: str, tier: str) -> str:
    """The Gemini API's flex tier has the rates of its batches, whose reads are not all halved."""
    return "batch" if (profile, tier) == ("gemini", "flex") else tier


def has_peak_hours(table: str, model_id: str) -> bool:
    return table == "deepseek" and model_id.startswith(("deepseek-v4", "deepseek-flash"))


def peak_factor(when: datetime) -> Decimal:
    day = when.date()
    weekend = day.weekday() >= 5 and day >= _DEEPSEEK_WEEKENDS_FROM
    holiday = any(0 <= (day - first).days < days for first, days in _CHINESE_HOLIDAYS)
    peak = day >= _DEEPSEEK_PEAKS_FROM and when.hour in _DEEPSEEK_PEAK_HOURS
    return Decimal(2 if peak and not (weekend or holiday) else 1)


def regional_factor(profile: str, model: Model, when: datetime) -> Decimal:
    """https://cloud.google.com/vertex-ai/generative-ai/pricing. Bedrock's is in the table."""
    released = model.family == "gemini" and "preview" not in model.words
    newer_gemini = released and model.version >= (3, 0)
    dearer = profile == "vertex-regional" and (
        (model.family == "claude" and model.version >= (4, 5))
        or (newer_gemini and when.date() >= _DEARER_GEMINI_FROM)
    )
    return _PREMIUM if dearer else Decimal(1)


def residency_factor(profile: str, model: Model, region: str | None) -> Decimal:
    """For a call that is kept to one region, where the profile's prices do not say so already.

    https://platform.claude.com/docs/en/build-with-claude/data-residency, and
    https://developers.openai.com/api/docs/pricing, for models released from 2026-03-05.
    """
    if region is None or profile in ("bedrock", "vertex-regional"):
        return Decimal(1)
    newer_gpt = model.family == "gpt" and (5, 4) <= model.version < NEWEST
    dearer = model.family == "claude" or (newer_gpt and region in _OPENAI_PROCESSES_IN)
    return _PREMIUM if dearer else Decimal(1)


def is_dearer_tier(model: Model, tier: str | None) -> bool:
    """Claude's priority tier is capacity that was bought ahead, at a price of its own."""
    return tier in ("fast", "ultrafast", "optimized") or (
        tier == "priority" and model.family != "claude"
    )


def may_cost_more(
    profile: str, name: str, model: Model, region: str | None, when: datetime
) -> bool:
    """Whether the list has only the least of several prices, and a reply does not say which."""
    if profile == "azure":  # Global deployments are the cheapest
        return region is None
    if profile == "bedrock":  # the table has only commercial regions' prices
        return name.startswith("us-gov.")
    if profile == "openai":
        return region not in (None, *_OPENAI_PROCESSES_IN)
    writes_cost = model.family == "gemini" and not model.words.isdisjoint(_GEMINI_PAID_WRITES)
    return profile.startswith("vertex") and writes_cost and when.date() >= _VERTEX_WRITES_FROM


def fee_for(fee: str, uses: int, model: Model, listed: Mapping[str, Decimal]) -> Decimal | None:
    """In US dollars per thousand, like the `listed` rates."""
    if fee == Fee.WEB_SEARCH_PREVIEW:
        if model.family == "gpt" and model.version < (5, 0) and Fee.WEB_SEARCH in listed:
            return uses * _PREVIEW_WITHOUT_REASONING
        fee = Fee.WEB_SEARCH
    if model.family == "gemini" and model.version < (3, 0):
        uses = 1  # for each prompt, however many queries it makes
    return uses * listed[fee] if fee in listed else None


def tier_factor(profile: str, model: Model, tier: str) -> Decimal | None:
    """A tier's share of every standard rate, for a model that has no rates listed for it."""
    if tier == "batch":
        return Decimal("0.5") if profile in _HALF_PRICE_BATCHES else None
    if model.family == "gemini" and profile.startswith(("gemini", "vertex")):
        return _GEMINI_TIERS.get(tier)
    stated = profile == "bedrock" and model.family not in ("claude", "gpt")
    return _BEDROCK_TIERS.get(tier) if stated else None
