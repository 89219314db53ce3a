"""Maps `/PROVIDER/...` to an address under that provider's base URL, and never outside it."""

import re
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from keepwarm.providers.catalog import Catalog
from keepwarm.providers.profiles import NAMED
from keepwarm.providers.rules import DialectName
from keepwarm.proxy.refusing import Refused
from keepwarm.settings import ProviderSettings, Settings

_VERSION = re.compile(r"/v\d\w*$")
_CLIMBS = re.compile(r"[/\\]\.\.(?:[/\\;?#\x00-\x20]|$)")
_DECODINGS = 3  # each gateway behind the upstream's address may decode the path once more


class Route(Struct, frozen=True):
    name: str
    base: str
    known_as: str  # the base URL that the engine is told
    version: str  # the base URL's last segment, if that is like "/v1"
    dialect: DialectName

    @property
    def origin(self) -> str:
        """What may be shown: some gateways take their key in the path."""
        return str(URL(self.base).origin())

    def url_for(self, rest: str) -> str:
        """The engine's URL for what follows `/PROVIDER` in a request's target."""
        path, mark, query = rest.partition("?")
        if path.startswith("//"):  # from a base URL with a slash at its end
            path = "/" + path.lstrip("/")
        if "#" in rest or _climbs(path):
            raise Refused(400, "bad_path", "A path may hold no '..' segment and no '#'.")
        if self.version and f"{path}/".startswith(f"{self.version}/"):
            path = path.removeprefix(self.version)
        elif not self.version and self.dialect == "anthropic" and path.startswith("/messages"):
            path = f"/v1{path}"  # the AI SDK takes ANTHROPIC_BASE_URL to end in it
        return f"{self.known_as}{path}{mark}{query}"

    def address(self, url: str) -> URL:
        """Where to send what the engine knows as `url`."""
        return URL(self.base + url[len(self.known_as) :], encoded=True)


class Routes:
    """`settings` are the user's, with what makes the engine tell every route from the others."""

    def __init__(self, settings: Settings) -> None:
        catalog = Catalog(settings)
        entries = dict(settings.providers)
        declared = {name: _normal(p.base_url) for name, p in entries.items() if p.base_url}
        adjusted = {NAMED[name].name: p for name, p in entries.items() if not p.base_url}
        self._routes: dict[str, Route] = {}
        for name in catalog.names():
            base = known_as = _normal(catalog.base_url(name) or "")
            entry = entries.get(name) or adjusted.get(name) or ProviderSettings()
            profile = NAMED.get(entry.profile or name)
            dialect = profile.dialect if profile else "openai-chat"
            if any(_overlap(base, url) for other, url in declared.items() if other != name):
                # The engine goes by the URL alone, so each gets a path of its own there.
                origin = str(URL(base).origin())
                known_as = f"{origin}/~{name.encode().hex()}{base.removeprefix(origin)}"
            if known_as != base or name in declared or catalog.endpoint(base, dialect).guessed:
                entries[name] = replace(entry, base_url=known_as)
            version = _VERSION.search(URL(base).raw_path)
            self._routes[name] = Route(name, base, known_as, version[0] if version else "", dialect)
        self.settings = replace(settings, providers=entries)

    def split(self, target: str) -> tuple[Route | None, str]:
        """The route that a request's target names, and the rest of the target."""
        name = target[1:].partition("/")[0].partition("?")[0]
        if not target.startswith("/"):
            return None, target
        return self._routes.get(unquote(name)), target[1 + len(name) :]

    def unknown(self) -> Refused:
        return Refused(
            404,
            "unknown_provider",
            "The path must begin with a provider, as in /anthropic/v1/messages. "
            f"These have a base_url: {', '.join(self._routes)}.",
        )


def _normal(base_url: str) -> str:
    return str(URL(base_url)).rstrip("/")


def _overlap(one: str, other: str) -> bool:
    return f"{one}/".startswith(f"{other}/") or f"{other}/".startswith(f"{one}/")


def _climbs(path: str) -> bool:
    # An encoded slash by itself is fine: Bedrock's model ARNs have one.
    for _ in range(_DECODINGS):
        path = unquote(path)
    return bool(_CLIMBS.search(path)) or unquote(path) != path
