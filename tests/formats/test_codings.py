import gzip
import zlib

import pytest

from keepwarm.formats.framing import decoder_for

TEXT = b'data: {"usage": {}}\n\n' * 50


@pytest.mark.parametrize(
    ("coding", "data"),
    [
        ("deflate", zlib.compress(TEXT)),
        ("deflate", zlib.compress(TEXT, wbits=-15)),
        ("deflate", zlib.compress(TEXT, 0, wbits=-15)),
        ("GZIP, identity", gzip.compress(TEXT)),
        ("UTF-8", TEXT),
        ("none", TEXT),
    ],
    ids=["zlib", "bare", "bare-stored", "listed", "charset", "none"],
)
@pytest.mark.parametrize("size", [1, 10_000])
def test_a_body_that_http_clients_read_is_read(coding, data, size):
    decode = decoder_for(coding)
    chunks = [b"", *(data[at : at + size] for at in range(0, len(data), size))]
    assert b"".join(piece for chunk in chunks for piece in decode(chunk)) == TEXT


@pytest.mark.parametrize("coding", ["compress", "gzip, br"])
def test_an_unknown_or_stacked_coding_is_left_alone(coding):
    assert decoder_for(coding) is None
