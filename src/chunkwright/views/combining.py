"""Put several sources together as one tree."""

from collections.abc import Sequence

from chunkwright.errors import OptionError
from chunkwright.model.tree import Tree
from chunkwright.views.concat.tree import ConcatView
from chunkwright.views.options import SourceOptions


def combine_parts(parts: Sequence[Tree], options: SourceOptions) -> Tree:
    """Combine views that open on demand. The result owns them, and pickles."""
    if options.concat is None:
        raise OptionError(
            f"there are {len(parts):,} sources, from {parts[0].location!r} to "
            f"{parts[-1].location!r}. To join them, name the dimension with concat (--concat time)."
        )
    return ConcatView(parts, options.concat, follow_links=options.follow_links)
