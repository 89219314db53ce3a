"""Which variables send a command's calls to the proxy, and where the proxy sends them on."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.errors import ConfigError
from keepwarm.providers.catalog import Catalog
from keepwarm.providers.profiles import NAMED
from keepwarm.runtime.outer import OUTER, outer_addresses
from keepwarm.settings import ProviderSettings, Settings


class Convention(Struct, frozen=True):
    provider: str
    variables: tuple[str, ...]  # the official SDKs' first, then LiteLLM's
    yields_to: tuple[str, ...] = ()  # signs of an address that the first variable would override


CONVENTIONS = (
    Convention("anthropic", ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE")),
    # Node's AzureOpenAI prefers OPENAI_BASE_URL to its endpoint, and would send its key there.
    Convention(
        "openai",
        ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
        ("AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY"),
    ),
    Convention("gemini", ("GOOGLE_GEMINI_BASE_URL",)),
)


class Redirect(Struct, frozen=True):
    variable: str
    upstream: str
    path: str  # on the proxy
    profile: str

    @property
    def origin(self) -> str:
        """What may be shown: some gateways take their key in the path."""
        url = urlsplit(self.upstream)
        return f"{url.scheme}://{url.netloc}"


class Wiring(Struct):
    settings: Settings  # with an entry for each upstream that only a variable names
    redirects: list[Redirect] = []
    left_alone: dict[str, str] = {}  # by variable, the reason


def wire(settings: Settings, environ: Mapping[str, str], deferred: Collection[str] = ()) -> Wiring:
    """Send each call where it would have gone. `deferred` are variables of a .env file."""
    # The token is for `serve`. The command would not know to send it.
    private = replace(settings, proxy=replace(settings.proxy, token=None))
    wiring, outer = Wiring(private), outer_addresses(environ)
    for convention in CONVENTIONS:
        provider, variables = convention.provider, convention.variables
        given = {name: url for name in variables if (url := environ.get(name, "").strip())}
        for variable, url in given.items():
            try:
                _keep(wiring, settings, provider, variable, outer.get(url, url).rstrip("/"))
            except ConfigError:
                wiring.left_alone[variable] = "it is no http(s) URL, or holds a password or query"
        if given:
            continue  # a variable that we added could outrank the user's
        if rival := next(filter(environ.get, convention.yields_to), None):
            wiring.left_alone[variables[0]] = f"{rival} is set"
        elif rival := next((n for n in variables + convention.yields_to if n in deferred), None):
            wiring.left_alone[variables[0]] = f"a .env file sets {rival}"
        else:
            catalog = Catalog(settings)
            url = catalog.base_url(provider) or ""
            profile = catalog.endpoint(url, NAMED[provider].dialect).profile
            wiring.redirects.append(Redirect(variables[0], url, f"/{provider}", profile))
    return wiring


def _keep(wiring: Wiring, users: Settings, provider: str, variable: str, url: str) -> None:
    ProviderSettings(base_url=url)  # checks it
    settings, catalog = wiring.settings, Catalog(wiring.settings)
    endpoint = Catalog(users).endpoint(url, NAMED[provider].dialect)
    # LiteLLM adds this ending unless it sees it, so it has to stay in sight.
    base = url.removesuffix("/v1/messages")
    routes = (endpoint.entry or provider, provider, *catalog.names())
    name = next((name for name in routes if catalog.base_url(name) == base), None)
    if name is None:
        # Not under the provider's name, which would declare a gateway to be that provider.
        name = re.sub(r"[^\w.-]", "-", urlsplit(url).netloc, flags=re.ASCII)
        while name in settings.providers or name in NAMED:
            name += "_"
        entry = settings.providers.get(endpoint.entry or "", ProviderSettings())
        profile = None if endpoint.guessed else endpoint.profile
        entry = replace(entry, base_url=base, profile=profile)
        wiring.settings = replace(settings, providers={**settings.providers, name: entry})
    path = f"/{name}{url.removeprefix(base)}"
    wiring.redirects.append(Redirect(variable, url, path, endpoint.profile))


def dotenv_names(folder: Path) -> set[str]:
    """What the command may load later. Loaders do not replace a variable that is already set.

    Only names are taken, so a cloned repository can keep a call from the proxy but not steer it.
    """
    names = set()
    for file in (parent / ".env" for parent in (folder, *folder.parents)):
        try:
            text = file.read_text("utf-8-sig", "replace") if file.is_file() else ""
        except OSError:
            continue
        names.update(re.findall(r"(?m)^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*[\"']?[\w$]", text))
    return names


def child_environment(
    environ: Mapping[str, str], redirects: Sequence[Redirect], proxy_url: str
) -> dict[str, str]:
    child = dict(environ) | {each.variable: proxy_url + each.path for each in redirects}
    child[OUTER] = json.dumps({proxy_url + each.path: each.upstream for each in redirects})
    # Behind any base URL, Claude Code may send every tool in full unless it is told otherwise.
    # Other makers' Messages APIs do not have tool search.
    if ("ANTHROPIC_BASE_URL", "anthropic") in {(each.variable, each.profile) for each in redirects}:
        child["ENABLE_TOOL_SEARCH"] = environ.get("ENABLE_TOOL_SEARCH") or "true"
    if any(environ.get(name) for name in environ if re.fullmatch("(?i)(https?|all)_proxy", name)):
        host = urlsplit(proxy_url).hostname
        # Programs differ in which spelling they read first.
        for name, other in ("no_proxy", "NO_PROXY"), ("NO_PROXY", "no_proxy"):
            exempt = environ.get(name) or environ.get(other, "")
            child[name] = "*" if exempt.strip() == "*" else f"{exempt},{host}".lstrip(",")
    return child
