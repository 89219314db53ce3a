import pytest

from keepwarm import Settings
from keepwarm.cli.run_environment import OUTER, child_environment, dotenv_names, wire
from keepwarm.errors import ConfigError
from keepwarm.providers.catalog import Catalog
from keepwarm.proxy.key_check import is_checked, split_check
from keepwarm.proxy.routes import Routes

PROXY = "http://127.0.0.1:7000"
GATEWAY = "https://llm.example.com"


def child(environ, settings=None, deferred=(), proxy=PROXY):
    """The child's variables, and the upstream that each one's address leads to."""
    wiring = wire(settings or Settings(), environ, dict.fromkeys(deferred, ".env"))
    variables = child_environment(environ, wiring.redirects, proxy)
    reached = {}
    for variable, url in variables.items():
        if url.startswith(proxy):
            route, rest = Routes(wiring.settings).split(split_check(url.removeprefix(proxy))[1])
            reached[variable] = str(route.address(route.url_for(rest)))
    return variables, reached


def test_with_nothing_set_each_sdk_reaches_its_maker():
    assert child({"OPENAI_BASE_URL": " "})[1] == {
        "ANTHROPIC_BASE_URL": "https://api.anthropic.com",
        "OPENAI_BASE_URL": "https://api.openai.com/v1",
        "GOOGLE_GEMINI_BASE_URL": "https://generativelanguage.googleapis.com",
    }


def test_each_variable_keeps_its_own_upstream_over_the_settings():
    given = {
        "ANTHROPIC_BASE_URL": f"{GATEWAY}/claude",
        "ANTHROPIC_API_BASE": f"{GATEWAY}/other/v1/messages",
        "OPENAI_BASE_URL": "https://openrouter.ai/api/v1",
        "OPENAI_API_BASE": "http://[::1]:4000/v1",
        "GOOGLE_GEMINI_BASE_URL": GATEWAY,
    }
    settings = Settings(providers={"anthropic": {"base_url": "http://127.0.0.1:9000"}})
    variables, reached = child(given, settings)
    assert reached == given
    assert variables["ANTHROPIC_API_BASE"].endswith("/v1/messages")
    assert child({}, settings)[1]["ANTHROPIC_BASE_URL"] == "http://127.0.0.1:9000"


@pytest.mark.parametrize(
    ("variable", "url", "dialect"),
    [
        ("ANTHROPIC_BASE_URL", GATEWAY, "anthropic"),
        ("ANTHROPIC_BASE_URL", "https://api.z.ai/api/anthropic", "anthropic"),
        ("OPENAI_BASE_URL", f"{GATEWAY}/v1", "openai-chat"),
        ("OPENAI_BASE_URL", f"{GATEWAY}/office/v1", "openai-chat"),
        ("OPENAI_BASE_URL", "https://eu.api.openai.com/v1", "openai-chat"),
    ],
)
def test_an_upstream_gets_the_rules_that_the_library_would_give_it(variable, url, dialect):
    settings = Settings(
        providers={
            "anthropic": {"prompt_cache_ttl": "1h"},
            "office": {"base_url": f"{GATEWAY}/office", "prompt_cache": "auto", "scope": "a"},
        }
    )
    before = Catalog(settings).endpoint(url, dialect)
    after = Catalog(wire(settings, {variable: url}, {}).settings).endpoint(url, dialect)
    for fact in "profile", "edits", "ttl", "scope", "guessed":
        assert getattr(after, fact) == getattr(before, fact)


@pytest.mark.parametrize(
    ("environ", "deferred"),
    [
        ({"OPENAI_API_BASE": GATEWAY}, ()),
        ({"AZURE_OPENAI_ENDPOINT": GATEWAY}, ()),
        ({}, {"OPENAI_API_BASE"}),
        ({}, {"OPENAI_BASE_URL"}),
    ],
)
def test_no_variable_is_added_that_would_send_another_hosts_key_to_openai(environ, deferred):
    assert "OPENAI_BASE_URL" not in child(environ, deferred=deferred)[0]


@pytest.mark.parametrize("name", ["OPENAI_BASE_URL", "OPENAI_API_BASE", "AZURE_OPENAI_API_KEY"])
def test_no_file_lifts_a_budget(name):
    settings = Settings(budgets={"day_usd": 1})
    with pytest.raises(ConfigError, match=f".env sets {name}.* Export OPENAI_BASE_URL"):
        child({}, settings, {name})
    assert child({"OPENAI_BASE_URL": GATEWAY}, settings, {name})[1]["OPENAI_BASE_URL"] == GATEWAY


def test_only_an_assumed_upstream_checks_keys_also_inside_another_run():
    settings = Settings(providers={"anthropic": {"base_url": GATEWAY}})
    outer, _ = child({"OPENAI_BASE_URL": GATEWAY}, settings)
    inner, _ = child(outer, proxy="http://127.0.0.1:7001")
    for variables in outer, inner:
        assert is_checked(variables["ANTHROPIC_BASE_URL"])
        assert is_checked(variables["GOOGLE_GEMINI_BASE_URL"])
        assert not is_checked(variables["OPENAI_BASE_URL"])


@pytest.mark.parametrize("environ", [{}, {"OPENAI_BASE_URL": "https://api.openai.com/v1/"}])
def test_openais_address_keeps_the_ending_that_opencodes_sign_in_looks_for(environ):
    assert child(environ)[0]["OPENAI_BASE_URL"].endswith("/v1")


def test_names_in_dotenv_files_here_and_above(tmp_path):
    (tmp_path / ".env").write_text('A=1\n# C=1\nD=\nE=""\nF= # later\nB=1\n')
    (tmp_path / "app" / ".env").mkdir(parents=True)  # a virtual environment
    (tmp_path / "app" / ".env.local").write_text("B=2")
    (tmp_path / "app" / ".env.example").write_text("G=1")
    (tmp_path / "other.env").write_text("H=1")
    (tmp_path / ".env.staging").write_text("I=1")
    found = dotenv_names(tmp_path / "app")
    assert {name: file.name for name, file in found.items() if len(name) == 1} == {
        "A": ".env",
        "B": ".env.local",
    }


@pytest.mark.parametrize(
    ("name", "command"),
    [
        (".env.development.local", []),
        (".env.production", []),
        ("staging.env", []),
        (".flaskenv", []),
        (".gemini/.env", []),
        ("conf/vars", ["node", "--env-file=conf/vars", "agent.js"]),
        ("conf/vars", ["uv", "run", "--env-file", "conf/vars"]),
    ],
)
def test_the_usual_files_are_read(tmp_path, name, command):
    file = tmp_path / name
    file.parent.mkdir(exist_ok=True)
    file.write_text(f"OPENAI_BASE_URL={GATEWAY}")
    assert dotenv_names(tmp_path, command)["OPENAI_BASE_URL"] == file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        'export\tOPENAI_BASE_URL = "{}" # café\r\n',
        "A=é\rnot a setting\rOPENAI_BASE_URL={}\r",
        "  openai_base_url=`{}`",
        "'OPENAI_BASE_URL'=${{HOST}}/v1",
    ],
)
def test_dotenv_files_as_people_write_them(tmp_path, text, encoding):
    (tmp_path / ".env").write_bytes(text.format(GATEWAY).encode(encoding))
    assert "OPENAI_BASE_URL" in dotenv_names(tmp_path)


@pytest.mark.parametrize(
    ("command", "is_installed", "saved", "is_set"),
    [
        (["gemini", "-p", "Hi"], False, None, False),
        (["npx", "@google/gemini-cli@latest"], False, "{}", False),
        (["sh", "-c", "git diff | gemini"], False, '// "selectedType": "vertex-ai"', False),
        (["make", "review"], True, None, False),
        (["gemini"], True, '{"security": {"auth": {"selectedType": "gemini-api-key"}}}', True),
        (["python", "gemini.py", "--model", "gemini/gemini-2.5-pro"], False, None, True),
    ],
)
def test_gemini_cli_gets_a_base_url_only_with_a_saved_sign_in(
    tmp_path, command, is_installed, saved, is_set
):
    if is_installed:
        (tmp_path / "gemini").touch(0o755)
    if saved:
        (tmp_path / ".gemini").mkdir()
        (tmp_path / ".gemini" / "settings.json").write_text(saved)
    wiring = wire(Settings(), {"HOME": str(tmp_path), "PATH": str(tmp_path)}, {}, command)
    assert ("GOOGLE_GEMINI_BASE_URL" in {each.variable for each in wiring.redirects}) == is_set


@pytest.mark.parametrize(
    "url", ["https://me:s3cret@example.com", f"{GATEWAY}?key=s3cret", "s3cret:80", "http://[s3cret"]
)
def test_an_address_that_cannot_be_relayed_stays_and_is_not_repeated(url):
    environ = {"ANTHROPIC_BASE_URL": url}
    assert child(environ)[0]["ANTHROPIC_BASE_URL"] == url
    assert "s3cret" not in wire(Settings(), environ, {}).left_alone["ANTHROPIC_BASE_URL"]


def test_a_run_inside_a_run_reaches_the_first_upstream():
    outer, reached = child({"OPENAI_BASE_URL": f"{GATEWAY}/v1"})
    assert child(outer, proxy="http://127.0.0.1:7001")[1] == reached
    assert child({OUTER: "[1"})[1] == child({})[1]


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, "true"),
        ({"ANTHROPIC_BASE_URL": GATEWAY}, "true"),
        ({"ENABLE_TOOL_SEARCH": "false"}, "false"),
        ({"ANTHROPIC_BASE_URL": "https://api.deepseek.com/anthropic"}, None),
    ],
)
def test_tool_search(environ, expected):
    assert child(environ)[0].get("ENABLE_TOOL_SEARCH") == expected


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, None),
        ({"https_proxy": GATEWAY}, "127.0.0.1"),
        ({"ALL_PROXY": GATEWAY, "NO_PROXY": ".corp"}, ".corp,127.0.0.1"),
        ({"HTTP_PROXY": GATEWAY, "no_proxy": "*"}, "*"),
    ],
)
def test_loopback_stays_out_of_an_outbound_proxy(environ, expected):
    variables = child(environ)[0]
    assert variables.get("NO_PROXY") == variables.get("no_proxy") == expected
