import pytest

from keepwarm import Settings
from keepwarm.cli.run_environment import OUTER, child_environment, dotenv_names, wire
from keepwarm.providers.catalog import Catalog

PROXY = "http://127.0.0.1:7000"
GATEWAY = "https://llm.example.com"


def child(environ, settings=None, deferred=(), proxy=PROXY):
    """The child's variables, and the upstream that each one's address leads to."""
    wiring = wire(settings or Settings(), environ, deferred)
    variables = child_environment(environ, wiring.redirects, proxy)
    reached = {}
    for variable, url in variables.items():
        if url.startswith(proxy):
            _, route, *rest = url.removeprefix(proxy).split("/")
            reached[variable] = "/".join([Catalog(wiring.settings).base_url(route), *rest])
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
    after = Catalog(wire(settings, {variable: url}).settings).endpoint(url, dialect)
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


def test_names_in_dotenv_files_here_and_above(tmp_path):
    (tmp_path / ".env").write_bytes(b'\xef\xbb\xbfA=1\r\nexport B = "x"\r\n# C=1\r\nD=\r\nE=\xe9\n')
    (tmp_path / "app" / ".env").mkdir(parents=True)  # a virtual environment
    assert dotenv_names(tmp_path / "app") & set("ABCD") == {"A", "B"}


@pytest.mark.parametrize(
    "url", ["https://me:s3cret@example.com", f"{GATEWAY}?key=s3cret", "s3cret:80", "http://[s3cret"]
)
def test_an_address_that_cannot_be_relayed_stays_and_is_not_repeated(url):
    environ = {"ANTHROPIC_BASE_URL": url}
    assert child(environ)[0]["ANTHROPIC_BASE_URL"] == url
    assert "s3cret" not in wire(Settings(), environ).left_alone["ANTHROPIC_BASE_URL"]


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
