"""Every setting, with its type and default. `runtime/config.py` reads the file and variables."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec.structs import replace

from keepwarm.providers.families import LIFETIME_NAMES
from keepwarm.providers.profiles import NAMED, PROFILES
from keepwarm.providers.rules import Lifetime, Rules, TokenRates
from keepwarm.settings.table import BadSetting, Check, Key, Layer, Origin, Table, one_of

MASK = "***"
# A URL with a slip in it, or KEY=VALUE pairs. As a file's name, it would show its password, and
# keep the rows from the database.
MEANT_A_DATABASE = re.compile(
    r"://|^postgres(?:ql)?(?:\+\w+)?(?::|//)|^[^/\\:]*:(?![/\\]).*@"
    r"|(?:^|[\s;])(?:host|hostaddr|dbname|password)\s*=",
    re.I,
)

LIMITS = ("budgets", "keep_alive_daily_usd")


def _is_base_url(text: str) -> bool:
    url = urlsplit(text)
    plain = text.isprintable() and not set(text) & set(" ?#") and "@" not in url.netloc
    return plain and url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0


def _is_ledger(text: str) -> bool:
    if "://" in text:
        return bool(re.fullmatch(r"sqlite:///(?!:memory:).+|postgres(ql)?(\+\w+)?://.*", text))
    if MEANT_A_DATABASE.search(text.strip()):
        return False
    # A bare word is more likely a misspelt "stdout" than the name of a file.
    return text in ("stdout", "off") or (text.isprintable() and bool(set(text) & set("./\\")))


def _mask_password(url: str) -> str:
    url = re.sub(r"(?i)([?&]\w*(?:password|secret|token|key)=)[^&]*", rf"\1{MASK}", url)
    # Up to the last "@", because a password is often pasted in with its own "@" or "/".
    return re.sub(r"(://[^:/]*:).*@", rf"\1{MASK}@", url)


def _is_shared_state(text: str) -> bool:
    if text in ("auto", "off"):
        return True
    url = urlsplit(text)
    # A password with a bare "/", "?" or "#" would be read as the host, and shown as that.
    whole = re.fullmatch(r"rediss?://[^/?#\s]+(/\d*)?(\?[^@#\s]*)?", text)
    return bool(whole and url.hostname) and url.port != 0


def _mask_login(url: str) -> str:
    """All before the host, because Redis URLs are also written with a password and no colon."""
    return _mask_password(re.sub(r"(?s)^(\w+://)?.*@", rf"\1{MASK}@", url))


def _are_in_order(lifetimes: tuple[Lifetime, ...]) -> bool:
    seconds = [lifetime.seconds for lifetime in lifetimes]
    return bool(seconds) and seconds[0] > 0 and seconds == sorted(set(seconds))


Switch = Literal["auto", "shadow", "off"]
Stabilize = Annotated[bool | Literal["split"], Check('true, false or "split"', lambda _: True)]
Share = Annotated[float, Check("a number from 0 to 1", lambda share: share <= 1)]
Secret = Annotated[str, Check("text that is not empty", bool, lambda _: MASK)]
BaseUrl = Annotated[
    str, Check("an http:// or https:// URL with no password or query", _is_base_url, str)
]
Ledger = Annotated[
    str,
    Check(
        '"stdout", "off", a file path or a database URL such as "sqlite:///FILE"',
        _is_ledger,
        _mask_password,
    ),
]
SharedState = Annotated[
    str,
    Check(
        '"auto", "off" or a URL such as "redis://:PASSWORD@HOST:6379/0" (percent-encode PASSWORD)',
        _is_shared_state,
        _mask_login,
    ),
]
ProfileName = Annotated[str, Check(f"one of {one_of(list(PROFILES))}", NAMED.__contains__)]


class Budgets(Table, frozen=True, kw_only=True):
    """Limits on spend. Tokens are `total_input` plus output; a day is a UTC day."""

    session_tokens: int | None = None
    session_usd: Decimal | None = None
    tenant_tokens: int | None = None
    tenant_usd: Decimal | None = None
    day_tokens: int | None = None
    day_usd: Decimal | None = None


_STRICTER_RULES: dict[str, Any] = {
    "step": Annotated[int, Check("a whole number, 1 or more", bool)],
    "lookback": Annotated[int, Check("a whole number, 1 or more", bool)],
    "lifetimes": Annotated[
        tuple[Lifetime, ...],
        Check("a list of {name, seconds, write} tables, shortest first", _are_in_order),
    ],
    "session_header": Annotated[
        str, Check("an HTTP header's name", lambda name: re.fullmatch("[A-Za-z0-9_-]+", name))
    ],
    "tokens": Annotated[
        TokenRates,
        Check(
            "a table of prose and tools (above 0), tool_overhead and framing",
            lambda rates: rates.prose and rates.tools,
        ),
    ],
}

if TYPE_CHECKING:

    class RuleOverrides(Table, frozen=True): ...

else:
    # Every field of `Rules`, made optional, so that a new rule can be overridden at once.
    _kinds = {name: kind | None for name, kind in (Rules.__annotations__ | _STRICTER_RULES).items()}
    _body = {"__annotations__": _kinds, "__module__": __name__, **dict.fromkeys(_kinds)}
    RuleOverrides = type(Table)("RuleOverrides", (Table,), _body, kw_only=True)


class Prices(Table, frozen=True, kw_only=True):
    """US dollars per million tokens."""

    input: Decimal | None = None
    output: Decimal | None = None
    cache_read: Decimal | None = None
    cache_write: Mapping[str, Decimal] = {}  # by lifetime
    multiplier: Decimal | None = None  # of the list's prices, as for a regional Azure deployment


class ProviderSettings(Table, frozen=True, kw_only=True):
    base_url: BaseUrl | None = None
    profile: ProfileName | None = None
    prompt_cache: Switch | None = None
    prompt_cache_ttl: str | None = None
    scope: str | None = None
    rules: RuleOverrides = RuleOverrides()


class ModelSettings(Table, frozen=True, kw_only=True):
    model: str | None = None  # which model this alias, deployment or ARN is
    rules: RuleOverrides = RuleOverrides()
    prices: Prices = Prices()


Token = Annotated[
    str,
    Check("ASCII text with no spaces", lambda text: re.fullmatch("[!-~]+", text), lambda _: MASK),
]
Names = Annotated[tuple[str, ...], Check('a list such as ["one", "two"]', lambda _: True)]


class ProxySettings(Layer, frozen=True, kw_only=True):
    token: Token | None = None
    allowed_hosts: Names = ()
    allowed_origins: Names = ()
    max_body_mb: Annotated[int, Check("a whole number, 1 or more", bool)] = 128
    drain_seconds: int = 600


class Settings(Layer, frozen=True, kw_only=True):
    """Settings given in code, with the names and values of the TOML file. Tables may be dicts.

    Passed to `wrap` or `instrument`, it overrides the file and the variables only for the keys that
    it names. It can lower a budget, but cannot raise one. A bad value raises `ConfigError`.
    """

    prompt_cache: Switch = "auto"
    rollout: Share = 1.0
    prompt_cache_ttl: str = "auto"
    stabilize: Stabilize = False
    capture: bool = False
    opentelemetry: bool = True
    provider_diagnostics: bool = False
    retime_markers: bool = False
    replace_markers: bool = False
    defer_trims: bool = False
    keep_alive: bool = False
    keep_alive_daily_usd: Decimal = Decimal(10)
    keep_alive_idle_seconds: int = 7200
    update_prices: bool = False
    hold_parallel: bool = False
    hold_parallel_seconds: int = 30
    scope: str | None = None
    ledger: Ledger | None = None
    secret: Secret | None = None
    shared_state: SharedState = "auto"
    learned_file: str | None = None
    budgets: Budgets = Budgets()
    proxy: ProxySettings = ProxySettings()
    providers: Mapping[str, ProviderSettings] = {}
    models: Mapping[str, ModelSettings] = {}

    if TYPE_CHECKING:

        def __init__(self, **values: Any) -> None: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_lifetime(("prompt_cache_ttl",), self.prompt_cache_ttl, ["auto", *self._lifetimes()])

    def check_entries(self) -> None:
        """Raise if an entry lacks something. Not done at once: another layer may supply it."""
        self._check_providers()
        self._check_lifetimes()

    def _check_providers(self) -> None:
        for name, provider in self.providers.items():
            if provider.base_url:
                continue
            if name not in NAMED:
                problem = f"needs a base_url, or a built-in name: {one_of(list(PROFILES))}"
                raise BadSetting(("providers", name), problem)
            if NAMED[provider.profile or name] is not NAMED[name]:
                raise BadSetting(("providers", name), "needs a base_url to take another profile")

    def _lifetimes(self) -> list[str]:
        names = list(LIFETIME_NAMES)
        entries: list[ProviderSettings | ModelSettings] = [
            *self.providers.values(),
            *self.models.values(),
        ]
        for entry in entries:
            own = entry.rules.given().get("lifetimes", ())
            names += [lifetime.name for lifetime in own if lifetime.name not in names]
        return names

    def _check_lifetimes(self) -> None:
        names = self._lifetimes()
        for name, provider in self.providers.items():
            key: Key = ("providers", name, "prompt_cache_ttl")
            _check_lifetime(key, provider.prompt_cache_ttl, ["auto", *names])
        for name, model in self.models.items():
            for lifetime in model.prices.cache_write:
                key = ("models", name, "prices", "cache_write", lifetime)
                _check_lifetime(key, lifetime, names)


def _check_lifetime(key: Key, value: str | None, allowed: list[str]) -> None:
    if value is not None and value not in allowed:
        raise BadSetting(key, f"{value!r} is not allowed; use one of {one_of(allowed)}")


def overlay(lower: Settings, upper: Settings) -> Settings:
    """`lower`, with what `upper` names. A limit on spend only gets tighter."""
    return Settings(**_merge(lower, upper, ()))


def completed(settings: Settings) -> Settings:
    """Checked as a whole, and marked so that no file or variable is put under them again."""
    settings.check_entries()
    return replace(settings, _origin=Origin(settings._origin.names, complete=True))


def is_complete(settings: Settings) -> bool:
    return settings._origin.complete


def _merge(lower: Any, upper: Any, key: Key) -> Any:
    if not isinstance(upper, Table | Mapping):
        return min(lower, upper) if key[0] in LIMITS else upper
    values = _entries(lower)
    for name, value in _entries(upper).items():
        values[name] = _merge(values[name], value, (*key, name)) if name in values else value
    return values


def _entries(table: Table | Mapping[str, Any]) -> dict[str, Any]:
    return table.named() if isinstance(table, Table) else dict(table)
