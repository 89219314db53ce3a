import gzip
import json
import lzma

import pytest

from keepwarm.formats import infer_dialect
from keepwarm.simulator.translate import TRANSLATORS, from_chat
from keepwarm.tools import request_files
from keepwarm.tools.request_files import BadFile, read_requests

BODIES = [
    {"model": "gpt-4o", "n": 1e3, "stream": False, "messages": [{"role": "user", "content": text}]}
    for text in ("café", 'a "b"\n😀\u2028')
]
LINES = "".join(json.dumps(body, ensure_ascii=False) + "\n" for body in BODIES)
SAVED = {
    "lines": LINES.encode(),
    "mark and CRLF": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "UTF-16": LINES.encode("utf-16"),
    "array": json.dumps(BODIES).encode(),
    "pretty array": json.dumps(BODIES, indent=2).encode(),
    "pretty bodies": "\n".join(json.dumps(body, indent=2) for body in BODIES).encode(),
    "gzip": gzip.compress(LINES.encode()),
    "xz": lzma.compress(LINES.encode("utf-8-sig")),
}


@pytest.fixture
def read(tmp_path):
    def entries(data):
        (tmp_path / "log").write_bytes(data if isinstance(data, bytes) else data.encode())
        return list(read_requests(tmp_path / "log"))

    return entries


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_reads_alike_wherever_a_chunk_ends(read, form, monkeypatch):
    for size in (*range(1, 40), 2**18):
        monkeypatch.setattr(request_files, "_CHUNK", size)
        assert [entry.request for entry in read(SAVED[form])] == BODIES


def test_lines_are_numbered_as_an_editor_shows_them(read):
    assert [entry.line for entry in read(SAVED["mark and CRLF"])] == [1, 3]


def test_seconds_may_be_written_as_text(read):
    assert read('{"at": "20261231", "request": {"input": "a"}}')[0].at == 20_261_231


def test_a_row_gives_its_time_session_and_url(read):
    row = {
        "at": "1970-01-01T01:01:00+01:00",
        "session": 7,
        "url": "http://127.0.0.1/model/nova-pro/converse",
        "request": {"messages": []},
        "usage": {"inputTokens": 5},
    }
    (entry,) = read(json.dumps(row))
    assert (entry.at, entry.session, entry.dialect) == (60, "7", "converse")
    assert entry.model == "nova-pro"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (LINES + '\n{"messages": [}\n' + LINES, "line 4: is not valid JSON"),
        (LINES + '{"messages": [\n' + LINES, "line 3: is not valid JSON"),
        (LINES + '{"messages": "cut sh', "line 3: is not valid JSON"),
        ("[" + LINES, "line 2: is not valid JSON"),
        (LINES + "12\n", "line 3: is not a JSON object"),
        ('{"name": "x"}', "line 1: is not a request"),
        ('{"at": 1798718400000, "request": {"messages": []}}', "line 1: the time"),
        ('{"a":' + "[" * 100_000, "nested too deeply"),
        (" \n", "holds no requests"),
        (b'{"input": "caf\xe9"}', "is not UTF-8"),
        (SAVED["gzip"][:-12], "cannot be read"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_named_with_its_cause(read, data, message):
    with pytest.raises(BadFile, match=message):
        read(data)


def test_the_first_request_comes_before_the_rest_is_read(tmp_path):
    (tmp_path / "log").write_bytes(LINES.encode() * 10_000 + b"\xff")
    assert next(read_requests(tmp_path / "log")).request == BODIES[0]


@pytest.mark.parametrize("dialect", TRANSLATORS)
def test_a_bare_body_tells_its_dialect(dialect):
    chat = {"messages": [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]}
    assert infer_dialect(from_chat(chat, dialect, "some-model")[1]) == dialect


@pytest.mark.parametrize("key", ["at", "recorded_at", "timestamp"])
def test_a_rows_time_is_found_under_its_usual_names(tmp_path, key):
    path = tmp_path / "log.jsonl"
    path.write_text(json.dumps({key: "1970-01-01T00:01:00Z", "request": {"messages": []}}))
    assert [entry.at for entry in read_requests(path)] == [60]
