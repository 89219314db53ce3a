"""Finds the rules for a call's URL and model, with the user's settings applied."""

import logging
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from keepwarm.errors import ConfigError
from keepwarm.providers.families import CACHES, KEYLESS, PAID_5M, TRAITS, apply
from keepwarm.providers.names import NEWEST, Model, identify, unwrap_arn
from keepwarm.providers.profiles import HOMES, NAMED, PROFILES, Profile
from keepwarm.providers.rules import Control, DialectName, Endpoint, Routing, Rules
from keepwarm.settings import ModelSettings, ProviderSettings, Settings

log = logging.getLogger("keepwarm")

_REMEMBERED = 1024  # endpoints, models, sets of rules and warnings, each
_PORTS = {"http": 80, "https": 443}
_OWN_PATHS = ("bedrock", "vertex", "gemini")  # profiles whose paths no other host copies
# Elsewhere an unknown model loses nothing, as the edits do not depend on the model.
_MODEL_MATTERS = ("anthropic", "bedrock", "vertex", "vertex-regional", "openai", "azure")
_NO_ENTRY = ProviderSettings()


class Catalog:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        bases = [
            (_Address(p.base_url), name) for name, p in settings.providers.items() if p.base_url
        ]
        self._bases = sorted(bases, key=lambda base: -len(base[0].path))
        # Entries with no address of their own adjust a built-in profile wherever it is found.
        self._adjusted = {
            NAMED[name].name: name for name, p in settings.providers.items() if not p.base_url
        }
        self._endpoint = lru_cache(_REMEMBERED)(self._find_endpoint)
        self._rules = lru_cache(_REMEMBERED)(self._find_rules)
        self.model = lru_cache(_REMEMBERED)(self._find_model)
        self._warn_once = lru_cache(_REMEMBERED)(_warn_unknown)

    def endpoint(self, url: str, dialect: DialectName) -> Endpoint:
        # The query goes first, since it may hold a key that must not sit in the memo.
        return self._endpoint(url.partition("?")[0], dialect)

    def _find_model(self, name: str) -> str:
        """The name after the user's aliases.

        An alias with rules or prices of its own keeps its name, so that they are found again
        and never reach calls made to the model directly.
        """
        entry = self._settings.models.get(name)
        if entry is not None and (entry.rules.given() or entry.prices.given()):
            return name
        return self.resolve(name)[0]

    def resolve(self, name: str) -> tuple[str, list[ModelSettings]]:
        """The model that a name stands for, and the entries that apply, the most specific last."""
        models = self._settings.models
        entry = models.get(name) or models.get(unwrap_arn(name))
        target = unwrap_arn(entry.model if entry and entry.model else name)
        return target, [found for found in (models.get(target), entry) if found is not None]

    def rules(self, endpoint: Endpoint, dialect: DialectName, model: str) -> Rules:
        rules = self._rules(endpoint.profile, endpoint.entry, endpoint.guessed, dialect, model)
        if rules.retention is not None and rules.retention.name == endpoint.ttl:
            return replace(rules, lifetimes=(*rules.lifetimes, rules.retention))
        return rules

    def base_url(self, name: str) -> str | None:
        """The upstream of a named provider, where it has a fixed one."""
        entry = self._settings.providers.get(name)
        if entry is not None and entry.base_url:
            return entry.base_url.rstrip("/")
        return NAMED[name].base_url if name in NAMED else None

    def names(self) -> tuple[str, ...]:
        """The providers that have a `base_url`."""
        return tuple(
            name for name in sorted({*PROFILES, *self._settings.providers}) if self.base_url(name)
        )

    def _find_endpoint(self, url: str, dialect: DialectName) -> Endpoint:
        settings, address = self._settings, _Address(url)
        base, key = next((pair for pair in self._bases if pair[0].covers(address)), (None, None))
        declared = key and (settings.providers[key].profile or key)
        known = NAMED.get(declared or "") or _by_host(address)
        by_path = _by_path(address.path, dialect)
        if known and known.is_gateway and by_path.name in _OWN_PATHS:
            known = None  # a gateway passes these on as they are
        profile = known or by_path
        if profile.name == "deepseek" and dialect == "anthropic":
            profile = PROFILES["deepseek-anthropic"]
        account = _vertex_account(address.path)
        if profile.name == "vertex" and _is_regional(address.host, account):
            profile = PROFILES["vertex-regional"]

        service = profile.variant_of or profile.name
        name = key or (service if known else address.netloc)
        key = key or self._adjusted.get(profile.name) or self._adjusted.get(service)
        entry = settings.providers[key] if key else _NO_ENTRY
        unasked = "off" if profile.name == "openai-compatible" else "auto"
        modes = settings.prompt_cache, entry.prompt_cache or unasked
        root = f"{address.scheme}://{address.netloc}{base.path if base else ''}"
        return Endpoint(
            name=name,
            profile=profile.name,
            origin=root.removesuffix(account) + account,
            edits="off" not in modes,
            rollout=0.0 if "shadow" in modes else settings.rollout,
            ttl=entry.prompt_cache_ttl or settings.prompt_cache_ttl,
            scope=entry.scope or settings.scope,
            entry=key,
            guessed=known is None,
        )

    def _find_rules(
        self, profile_name: str, key: str | None, guessed: bool, dialect: DialectName, name: str
    ) -> Rules:
        target, entries = self.resolve(name)
        profile, model = NAMED[profile_name], identify(target)
        rules = built_in_rules(profile, dialect, model, guessed=guessed)
        overrides = self._settings.providers[key].rules.given() if key else {}
        for entry in entries:
            overrides |= entry.rules.given()
        is_unknown = name and model.family is None and "control" not in overrides
        if is_unknown and profile.name in _MODEL_MATTERS:
            self._warn_once(name[:200])
        return replace(rules, **overrides)


def built_in_rules(
    profile: Profile, dialect: DialectName, model: Model, *, guessed: bool = False
) -> Rules:
    if profile.assumes and model.family != profile.assumes:
        # These APIs answer to other makers' names with a model of their own.
        model = replace(model, family=profile.assumes, version=NEWEST)
    fields: dict[str, Any] = apply(TRAITS, model, dialect)
    if model.family in profile.families:
        fields |= apply(CACHES, model, dialect)
    elif model.family is None and profile.name == dialect == "anthropic" and not guessed:
        # Every model there takes markers; this minimum and lifetime hold for all of them.
        fields |= {"control": Control.MARKERS, "minimum": 4096, "lifetimes": (PAID_5M,)}
    rules = Rules(**fields | apply(profile.cases, model, dialect))

    if model.family is None and dialect in ("anthropic", "converse") and not profile.is_local:
        rules = replace(rules, binds_thinking=True)  # it may be a Claude that does
    if guessed:
        unproven = ("merges_tool_runs", "system_messages", "deferred_tools", "diagnoses")
        rules = replace(rules, input_count_varies=True, **dict.fromkeys(unproven, False))
    if rules.control is Control.OPTIONAL_MARKERS and rules.automatic_read is None:
        rules = replace(rules, automatic_read=rules.read)
    keyless = model.family in KEYLESS or not KEYLESS.isdisjoint(model.words)
    if keyless and rules.routing in (Routing.PREFIX_KEY, Routing.SESSION_KEY):
        rules = replace(rules, routing=Routing.NONE)
    return rules


def rules_for(
    model: str, *, profile: str | None = None, dialect: DialectName | None = None
) -> Rules:
    """A model's built-in rules; by default on its maker's API, in the usual dialect there."""
    found = identify(model)
    profile = profile or HOMES.get(found.family or "", "openai-compatible")
    if profile not in NAMED:
        raise ConfigError(f"unknown profile {profile!r}; allowed: {', '.join(PROFILES)}")
    return built_in_rules(NAMED[profile], dialect or dialect_at(profile, model), found)


def usual_profile(model: str, dialect: DialectName | None) -> str:
    """Who serves a model: its maker, or a host that caches it in that dialect."""
    family = identify(model).family or ""
    if family == "claude" and dialect in ("openai-chat", "openai-responses"):
        return "openrouter"
    on_bedrock = dialect == "converse" or "anthropic." in model or model.startswith("arn:")
    return "bedrock" if on_bedrock else HOMES.get(family, "openai-compatible")


def dialect_at(profile: str, model: str) -> DialectName:
    home = NAMED[profile]
    native = identify(model).family == "claude" and home.name.startswith(("vertex", "azure"))
    return "anthropic" if native else home.dialect


def _warn_unknown(name: str) -> None:
    log.warning(
        "The model %r is unknown, so it gets cautious caching rules. Say which model it is with "
        '`model = "..."` under [models."NAME"] in the settings.',
        name,
    )


class _Address:
    """The parts of a URL that place it, without credentials or query."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.scheme, self.path = parts.scheme, parts.path.rstrip("/")
        self.host, self.port = (parts.hostname or "").rstrip("."), parts.port
        self.netloc = f"[{self.host}]" if ":" in self.host else self.host
        if self.port not in (None, _PORTS.get(self.scheme)):
            self.netloc += f":{self.port}"

    def covers(self, other: "_Address") -> bool:
        same_server = (self.scheme, self.netloc) == (other.scheme, other.netloc)
        return same_server and f"{other.path}/".startswith(f"{self.path}/")


def is_providers_host(host: str) -> bool:
    return any(_matches(pattern, host) for each in PROFILES.values() for pattern in each.hosts)


def _by_host(address: _Address) -> Profile | None:
    for profile in PROFILES.values():
        if any(_matches(pattern, address.host) for pattern in profile.hosts):
            return profile
        if profile.port is not None and profile.port == address.port:
            return profile
    return None


def _matches(pattern: str, host: str) -> bool:
    # Not fnmatch, which would compile a regular expression for each pattern on the first call.
    if "*" not in pattern:
        return host == pattern
    first, *middle, last = pattern.split("*")
    return host.startswith(first) and host.endswith(last) and all(part in host for part in middle)


def _by_path(path: str, dialect: DialectName) -> Profile:
    if dialect == "converse" or (
        "/model/" in path and path.rpartition("/")[2].startswith("invoke")
    ):
        return PROFILES["bedrock"]
    if dialect == "anthropic":
        return PROFILES["vertex" if path.lower().endswith("rawpredict") else "anthropic"]
    return PROFILES["gemini" if dialect.startswith("gemini") else "openai-compatible"]


def _vertex_account(path: str) -> str:
    """The "/projects/P/locations/L" of a path, or "" if it has none."""
    parts = path.partition("/projects/")[2].split("/")
    if len(parts) >= 3 and parts[1] == "locations":
        return f"/projects/{parts[0]}/locations/{parts[2]}"
    return ""


def _is_regional(host: str, account: str) -> bool:
    if account:
        return not account.endswith("/global")
    return host.endswith(("-aiplatform.googleapis.com", ".rep.googleapis.com"))
