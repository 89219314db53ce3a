"""Which variables send a command's calls to the proxy, and where the proxy sends them on."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from dotenv.parser import parse_stream
from msgspec import Struct
from msgspec.structs import replace

from keepwarm.errors import ConfigError
from keepwarm.providers.catalog import Catalog
from keepwarm.providers.profiles import NAMED
from keepwarm.proxy.key_check import checked_path, is_checked
from keepwarm.runtime.outer import OUTER, outer_addresses
from keepwarm.settings import ProviderSettings, Settings

_GEMINI_CLI = re.compile(r"(^|[\s/;&|(])gemini(-cli(@\S+)?)?($|[\s;&|)])")
_SIGNED_IN = re.compile(r'^(?!\s*//).*"selectedType"\s*:\s*"(?!gateway)\w', re.MULTILINE)

_SEARCHED_FOR = (".env", ".env.local", ".flaskenv", ".gemini/.env")  # also above, and at home
_ONLY_HERE = (".env[._-]*", "*.env", ".dev.vars")
_NEVER_LOADED = re.compile(r"[._-](example|sample|template|tmpl|dist|bak|backup|old|swp)\b|~$")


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
    label: str | None = None  # for the calls that bring none


def wire(
    settings: Settings,
    environ: Mapping[str, str],
    deferred: Mapping[str, Path],
    command: Sequence[str] = (),
) -> Wiring:
    """Send each call where it would have gone. `deferred` are variables that .env files set."""
    # The token is for `serve`. The command would not know to send it.
    private = replace(settings, proxy=replace(settings.proxy, token=None))
    wiring, outer = Wiring(private), outer_addresses(environ)
    for convention in CONVENTIONS:
        provider, variables = convention.provider, convention.variables
        given = {name: url for name in variables if (url := environ.get(name, "").strip())}
        for variable, url in given.items():
            # What an outer `run` assumed is still an assumption.
            check = checked_path(provider) if url in outer and is_checked(url) else ""
            try:
                _keep(wiring, settings, provider, variable, outer.get(url, url).rstrip("/"), check)
            except ConfigError:
                wiring.left_alone[variable] = "it is no http(s) URL, or holds a password or query"
        if given:
            continue  # a variable that we added could outrank the user's
        if rival := next(filter(environ.get, convention.yields_to), None):
            wiring.left_alone[variables[0]] = f"{rival} is set"
        elif rival := next((n for n in variables + convention.yields_to if n in deferred), None):
            reason = wiring.left_alone[variables[0]] = f"{deferred[rival]} sets {rival}"
            if settings.budgets.given():
                raise ConfigError(
                    f"A budget is set, but {reason}, and `run` cannot tell whether the command "
                    f"loads that file. Export {variables[0]} with the base URL that the command "
                    "should reach (your gateway's, or the provider's own), and run it again."
                )
        elif provider == "gemini" and _breaks_gemini_cli(command, environ):
            wiring.left_alone[variables[0]] = (
                "Gemini CLI would not start with it. Start `gemini` once and choose a sign-in"
            )
        else:
            catalog = Catalog(settings)
            url = catalog.base_url(provider) or ""
            profile = catalog.endpoint(url, NAMED[provider].dialect).profile
            # Checked even where the settings give the address: the program did not name that.
            path = f"{checked_path(provider)}/{provider}{_version(provider, url)}"
            wiring.redirects.append(Redirect(variables[0], url, path, profile))
    return wiring


def _breaks_gemini_cli(command: Sequence[str], environ: Mapping[str, str]) -> bool:
    """With no sign-in saved, 0.72.0 takes a base URL for a kind of sign-in, and rejects that."""
    path = os.pathsep.join([environ.get("PATH", ""), "node_modules/.bin"])  # a script may start it
    if not (any(map(_GEMINI_CLI.search, command)) or shutil.which("gemini", path=path)):
        return False
    file = Path(environ.get("GEMINI_CLI_HOME") or environ.get("HOME", ""), ".gemini/settings.json")
    try:
        return not _SIGNED_IN.search(file.read_text("utf-8", "replace"))
    except OSError:
        return True


def _keep(
    wiring: Wiring, users: Settings, provider: str, variable: str, url: str, check: str
) -> None:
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
    path = f"{check}/{name}{url.removeprefix(base)}{_version(provider, url)}"
    wiring.redirects.append(Redirect(variable, url, path, endpoint.profile))


def _version(provider: str, url: str) -> str:
    """Kept in sight: opencode's ChatGPT sign-in knows its calls by "/v1/responses"."""
    return "/v1" if provider == "openai" and url.endswith("/v1") else ""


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


def dotenv_names(folder: Path, command: Sequence[str] = ()) -> dict[str, Path]:
    """The variables that a command may load from a file later, each with the nearest such file.

    Loaders keep one that is already set. Only names are taken, so a cloned repository can keep a
    call from the proxy but not steer it. Nor does the order of the files matter: the command's own
    loader chooses among them.
    """
    found: dict[str, Path] = {}
    for file in filter(os.path.isfile, _dotenv_files(folder, command)):
        with suppress(OSError), file.open(encoding="utf-8-sig", errors="replace") as text:
            for line in parse_stream(text):
                if line.key and line.value:
                    found.setdefault(line.key.upper(), file)  # pydantic-settings ignores case
    return found


def _dotenv_files(folder: Path, command: Sequence[str]) -> Iterator[Path]:
    for option, following in zip(command, [*command[1:], ""], strict=False):
        name, _, value = option.partition("=")
        if name in ("--env-file", "--env-file-if-exists"):  # Node, Bun, Deno, uv and uvicorn
            yield folder / (value or following)
    for pattern in _ONLY_HERE:
        with suppress(OSError):
            files = sorted(folder.glob(pattern))
            yield from (file for file in files if not _NEVER_LOADED.search(file.name))
    places = [folder, *folder.parents]
    with suppress(RuntimeError):  # there may be no home folder
        places.append(Path.home())
    yield from (place / name for place in places for name in _SEARCHED_FOR)
