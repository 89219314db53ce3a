"""What the user can set. Reading files and the environment is the runtime's job."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct


class Budgets(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Limits on spend. Tokens are `total_input` plus output; a day is a UTC day."""

    session_tokens: int | None = None
    session_usd: Decimal | None = None
    tenant_tokens: int | None = None
    tenant_usd: Decimal | None = None
    day_tokens: int | None = None
    day_usd: Decimal | None = None


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    prompt_cache: Literal["auto", "off"] = "auto"
    prompt_cache_ttl: str = "auto"
    scope: str | None = None
    ledger: str | None = None
    secret: str | None = None
    budgets: Budgets = Budgets()
    providers: Mapping[str, Any] = {}
    models: Mapping[str, Any] = {}
