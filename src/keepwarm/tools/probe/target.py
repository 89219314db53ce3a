"""Where a probe goes, and with which key."""

import os
import re
from itertools import chain, count

from msgspec import Struct

from keepwarm.errors import ConfigError, KeepwarmError
from keepwarm.formats import DIALECTS
from keepwarm.formats.base import Dialect
from keepwarm.providers.catalog import Catalog
from keepwarm.providers.profiles import NAMED
from keepwarm.providers.rules import Rules
from keepwarm.settings import Settings
from keepwarm.tools.direct import address, dialect_named, headers_for

_NEW_NAME = "gateway"


class Target(Struct, frozen=True, kw_only=True):
    name: str  # of its entry in the settings
    entry: dict[str, str]  # what that entry needs, whatever is found
    dialect: Dialect
    model: str
    url: str
    headers: dict[str, str]
    settings: Settings  # with that entry

    def __repr__(self) -> str:
        return f"<Target {self.url}>"  # the headers hold a key

    @property
    def profile(self) -> str:
        return Catalog(self.settings).endpoint(self.url, self.dialect.name).profile

    @property
    def rules(self) -> Rules:
        catalog = Catalog(self.settings)
        return catalog.rules(
            catalog.endpoint(self.url, self.dialect.name), self.dialect.name, self.model
        )


def find_target(
    settings: Settings, where: str, model: str, dialect: str | None, key_variable: str | None
) -> Target:
    chosen = None if dialect is None else dialect_named(dialect)
    if "://" in where:
        name, base, chosen, headers = _by_url(settings, where, chosen, key_variable)
        url = base + chosen.path_for(model)
    elif key_variable:
        raise KeepwarmError("--key-env goes with a URL. A named provider has its own variable.")
    else:
        given = settings.providers.get(name := where)
        profile = NAMED.get((given and given.profile) or name)
        chosen = chosen or dialect_named(profile.dialect if profile else "openai-chat")
        url, headers = address(settings, name, chosen, model)
        base = url.removesuffix(chosen.path_for(model))
    entry = {} if name in NAMED and base == NAMED[name].base_url else {"base_url": base}
    known = settings.providers.get(name)
    if known and known.profile:
        entry["profile"] = known.profile
    try:
        own = Settings(prompt_cache="off", models=settings.models, providers={name: entry})
    except (ConfigError, ValueError):  # the URL is not repeated, as it may hold a password
        raise KeepwarmError("Give an http:// or https:// URL with no password or query.") from None
    return Target(
        name=name, entry=entry, dialect=chosen, model=model, url=url, headers=headers, settings=own
    )


def _by_url(
    settings: Settings, url: str, dialect: Dialect | None, key_variable: str | None
) -> tuple[str, str, Dialect, dict[str, str]]:
    base = url.rstrip("/")
    whole = next((d for d in DIALECTS.values() if d.url_path and base.endswith(d.url_path)), None)
    if whole:
        base = base.removesuffix(whole.path_for(""))
    dialect = dialect or whole or DIALECTS["openai-chat"]
    if "{}" in (path := dialect.url_path or ""):
        raise KeepwarmError(f"For {dialect.name}, set a provider's base_url and probe it by name.")
    headers = headers_for(dialect, _key(settings, base, key_variable))
    if path.startswith("/v1/"):
        base = base.removesuffix("/v1")
    same = (n for n, p in settings.providers.items() if (p.base_url or "").rstrip("/") == base)
    names = chain([_NEW_NAME], (f"{_NEW_NAME}-{n}" for n in count(2)))
    name = next(same, None) or next(each for each in names if each not in settings.providers)
    return name, base, dialect, headers


def _key(settings: Settings, base: str, variable: str | None) -> str:
    if variable is None:
        return "none"
    prefix = variable.lower().partition("_")[0]
    owners = [NAMED[prefix].name] if prefix in NAMED else []
    for name, provider in settings.providers.items():
        is_its_key = variable.upper() == re.sub(r"\W", "_", name).upper() + "_API_KEY"
        if is_its_key and (provider.base_url or "").rstrip("/") != base:
            owners.append(name)
    if owners:
        raise KeepwarmError(
            f"{variable} belongs to {owners[0]}, so it is not sent to this URL. "
            "Probe that provider by name, or put this URL's key in a variable of its own."
        )
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):  # not named: it may be a pasted key
        raise KeepwarmError("--key-env takes the name of a variable that holds a key.")
    return key
