"""The loops in C agree with zlib."""

import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chunkwright.codecs import loops

pytestmark = pytest.mark.skipif(not loops.BUILT, reason="the install found no C compiler")


@given(data=st.data(), nbytes=st.integers(1, 300))
def test_streams_inflate_as_in_zlib_and_any_misfit_is_noticed(data, nbytes):
    chunks = data.draw(
        st.lists(st.binary(min_size=nbytes, max_size=nbytes), min_size=1, max_size=5)
    )
    payloads, room = [zlib.compress(chunk) for chunk in chunks], bytearray(nbytes * len(chunks) + 1)
    assert loops.inflate_all(payloads, memoryview(room)[:-1])
    assert room == b"".join(chunks) + b"\0"

    at = data.draw(st.integers(0, len(chunks) - 1))
    wrong_sum = payloads[at][:-1] + bytes([payloads[at][-1] ^ 1])
    for misfit in (zlib.compress(chunks[at] + b"x"), zlib.compress(chunks[at][1:]), wrong_sum, b""):
        assert not loops.inflate_all(
            [*payloads[:at], misfit, *payloads[at + 1 :]], memoryview(room)[:-1]
        )
        assert room[-1] == 0
