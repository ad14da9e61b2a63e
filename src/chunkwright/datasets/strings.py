"""Arrays of text and bytes.

They have a fixed width, unless that would drop a trailing NUL or mostly hold padding. Then they
hold Python's own objects.
"""

import numpy as np

from chunkwright.datasets.block import cell_mask, objects, split
from chunkwright.engine.rows import windows
from chunkwright.geometry.types import Values

_MOST_WIDTH = 4096
_FREE_CHARACTERS = 2**20
"""Padding up to this much in all is not worth avoiding."""


def bytes_array(content: Values, starts: Values, lengths: Values) -> Values:
    """The strings that lie in `content`, an array of uint8."""
    width, total = int(lengths.max(initial=1)), int(lengths.sum())
    if _suits_fixed_width(len(lengths), width, total):
        table = windows(content.tobytes() + bytes(width), starts, width)
        table *= cell_mask(lengths[:, None], (width,))
        fixed = table.view(f"S{width}")[:, 0]
        if np.strings.str_len(fixed).sum() == total:
            return fixed
    return objects(split(content.tobytes(), lengths, starts))


def text_array(encoded: Values, encoding: str, errors: str) -> Values:
    """`encoded` has a fixed width, or holds objects, of which some may be text already."""
    if encoded.dtype.kind == "S" and encoding == "utf-8":
        codes = np.frombuffer(encoded.tobytes(), np.uint8)
        if codes.max(initial=0) < 128:
            return codes.astype(np.uint32).view(f"U{encoded.itemsize}").reshape(encoded.shape)
    texts = [
        each if isinstance(each, str) else each.decode(encoding, errors)
        for each in encoded.ravel().tolist()
    ]
    lengths = list(map(len, texts))
    width, total = max(lengths, default=0) or 1, sum(lengths)
    if _suits_fixed_width(len(texts), width, total):
        fixed = np.array(texts, f"U{width}")
        if np.strings.str_len(fixed).sum() == total:
            return fixed.reshape(encoded.shape)
    return objects(texts).reshape(encoded.shape)


def _suits_fixed_width(count: int, width: int, total: int) -> bool:
    return width <= _MOST_WIDTH and count * width <= max(4 * total, _FREE_CHARACTERS)
