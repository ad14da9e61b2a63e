"""Open any sources as one tree: find them, select from them and combine them."""

import errno
import glob
import os
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from chunkwright.commit.sidecars import journal_path
from chunkwright.errors import BusyError, Error, MissingFileError, OptionError, WrongTypeError
from chunkwright.formats.opening import open_tree
from chunkwright.formats.suffixes import has_known_suffix
from chunkwright.model.frozen import frozen
from chunkwright.model.spec import Format
from chunkwright.model.tree import Tree
from chunkwright.storage.locations import Url, absolute, is_file_object, is_remote, location_of
from chunkwright.storage.stamps import Stamps
from chunkwright.views import patterns
from chunkwright.views.options import SourceOptions

if TYPE_CHECKING:
    from chunkwright.views.view import View
    from chunkwright.views.xarray.tree import XarrayTree

Source: TypeAlias = str | Tree
"""A location, or a view of something that its caller has open."""


def find_sources(source: Any, options: SourceOptions) -> list[Source]:
    """The sources that a user means by a path, a URL, a pattern, an open object, or several."""
    sources: list[Source] = []
    several = isinstance(source, list | tuple) and any(
        _is_handle(each) or is_xarray(each) for each in source
    )
    for each in source if several else [source]:
        if _is_handle(each):
            sources.append(object_of(each._as_source(), each.name, options))
            continue
        if is_xarray(each):
            from chunkwright.views.xarray.tree import XarrayTree

            sources.append(XarrayTree(each))
            continue
        for given in given_locations(each, options):
            files, path = _split(given)
            sources += (object_of(file, path, options) for file in _expanded(files, options))
    return sources


def _is_handle(source: Any) -> bool:
    return hasattr(type(source), "_as_source")


def is_xarray(source: Any) -> bool:
    """Whether it is a Dataset, a DataArray or a DataTree. There is none until xarray is loaded."""
    xr = sys.modules.get("xarray")
    return xr is not None and isinstance(source, xr.Dataset | xr.DataArray | xr.DataTree)


def xarray_trees(sources: Iterable[Source]) -> list["XarrayTree"]:
    """The sources that are xarray objects."""
    module = sys.modules.get("chunkwright.views.xarray.tree")
    return [each for each in sources if module and isinstance(each, module.XarrayTree)]


def _split(location: str) -> tuple[str, str]:
    """A path that goes on past a file, as "scan.h5/entry/data" does, names an object in it."""
    if is_remote(location) or os.path.lexists(location):
        return location, "/"
    from pathlib import PurePath

    for file in PurePath(location).parents:
        path = f"/{PurePath(location).relative_to(file).as_posix()}"
        if os.path.isfile(file):
            return str(file), path
        if glob.has_magic(str(file)) and has_known_suffix(file.name) and not glob.has_magic(path):
            found = patterns.matches(str(file))
            if found and all(map(os.path.isfile, found)):
                return str(file), path
    return location, "/"


def object_of(source: Source, path: str, options: SourceOptions) -> Source:
    """A group of a source, or an array with its coordinates, as a source of its own."""
    if path == "/":
        return source
    from chunkwright.views.select.picking import pick_object
    from chunkwright.views.view import FileView

    tree = FileView(source, _stamped([source])) if isinstance(source, str) else source
    list(tree.inputs())  # A file is stamped as it is named, which must be before it is read.
    view = pick_object(tree, path, follow_links=options.follow_links)
    view.recipe = [_recipe_of(tree), path]
    view.release()
    return view


def locations_of(sources: Iterable[Source]) -> list[str]:
    return [each if isinstance(each, str) else each.location for each in sources]


def source_locations(source: Any, options: SourceOptions) -> list[str]:
    """Expand paths, URLs and patterns. A name that exists is never taken for a pattern."""
    return [
        each for given in given_locations(source, options) for each in _expanded(given, options)
    ]


def given_locations(source: Any, options: SourceOptions) -> list[str]:
    """One or several places as a user gave them, with their patterns not yet expanded."""
    # Open files and arrays can be looped over too, but what they give are not paths.
    holds_numbers = getattr(getattr(source, "dtype", None), "kind", "O") not in "OSUT"
    if isinstance(source, Mapping) or hasattr(source, "chunks") or holds_numbers:
        raise WrongTypeError(
            f"an object of type {type(source).__name__} is no source. Give the path of its file. "
            "Or wrap its values in an xarray.DataArray, or store them with create_array(name, "
            "data=...)."
        )
    single = isinstance(source, str | bytes | os.PathLike) or is_file_object(source)
    places = source if isinstance(source, Iterable) and not single else [source]
    if not (locations := [location_of(each, options.storage_options) for each in places]):
        raise OptionError("there is no source. Name at least one file.")
    return locations


def _expanded(location: str, options: SourceOptions) -> list[str]:
    """What a pattern matches. A folder that is no store stands for the files below it."""
    if _is_pattern(location):
        found = _matches(location)
    elif patterns.is_plain_folder(location):
        found = list(patterns.files_below(location))
        named = (has_known_suffix(each) or patterns.is_named_as_store(each) for each in found)
        if not (options.joins or any(named)):
            return [location]  # It may be a store that has lost its metadata.
    else:
        return [location]
    if not found:
        braces = " Only a shell expands braces: write them outside the quotes." * ("{" in location)
        raise MissingFileError(f"no file matches {location!r}. Check the path.{braces}")
    return found


def _is_pattern(location: str) -> bool:
    if isinstance(location, Url):
        return not location.is_web and glob.has_magic(location.path)
    return not (is_remote(location) or os.path.lexists(location)) and glob.has_magic(location)


def _matches(pattern: str) -> list[str]:
    if not isinstance(pattern, Url):
        return patterns.matches(pattern)
    from chunkwright.storage.remote.patterns import matches

    return matches(pattern)


@frozen
class OpenSource:
    """All the sources of a request as one tree, and the state of every file behind it."""

    tree: Tree
    locations: list[str]
    inputs: Stamps
    """Every file and store that the tree reads, as it was before it was read."""
    origin: str | Tree
    """What a worker needs to open the same tree: a location, or a view, which pickles."""

    @property
    def recipe(self) -> object:
        """What was taken from which files, and how it was combined. None for one as it is."""
        return getattr(self.tree, "recipe", None)

    @contextmanager
    def watched(self) -> Iterator[Callable[[], None]]:
        """Give the check that must pass, last of all, before a copy is published.

        A source that changes under a copy can also make it fail in any number of ways. The change
        is then named as the cause.
        """
        checked = False

        def require_unchanged() -> None:
            nonlocal checked
            checked = True  # From here on, it may be we who replace the source.
            if changed := self.inputs.changed() or (self.tree.stale() and self.tree.location):
                raise BusyError(
                    errno.EAGAIN,
                    f"{changed!r} was changed while it was copied, so nothing was written. A new "
                    "time, mode or hard link counts too. Wait for the program that changes it to "
                    "end, and try again.",
                )

        try:
            yield require_unchanged
        except (Error, OSError) as error:
            if not (checked or isinstance(error, BusyError)):
                require_unchanged()
            raise


@contextmanager
def open_source(
    sources: Sequence[Source], options: SourceOptions, *, target_format: Format | None = None
) -> Iterator[OpenSource]:
    """Open sources as one tree. Views are applied here, and no later step knows of them.

    One location with no options gives its format's own tree. `target_format` is that of a copy.
    """
    inputs = _stamped([each for each in sources if isinstance(each, str)])
    origin: str | Tree
    if is_plain(sources, options.exact):
        (location,) = locations_of(sources)
        tree, origin = open_tree(location), absolute(location)
        if options.follow_links and target_format:
            from chunkwright.formats.convert.cf_tree import conversion_source

            if (view := conversion_source(tree, target_format)) is not tree:
                tree = origin = view
        if options.accuracy is not None:
            tree = origin = _rounded(tree, origin, options, target_format)
    else:
        tree = origin = view_of(_parts(sources, inputs), options, target_format)
    with closing(tree):
        inputs.add(tree.inputs())
        yield OpenSource(tree, locations_of(sources), inputs, origin)


def source_tree(
    sources: Sequence[Source], options: SourceOptions, target_format: Format | None = None
) -> Tree:
    """Open sources for a job that writes nothing, and so need not know every file behind them."""
    if is_plain(sources, options):
        return open_tree(locations_of(sources)[0])
    return view_of(_parts(sources, None), options, target_format)


def _parts(sources: Sequence[Source], stamps: Stamps | None) -> list[Tree]:
    from chunkwright.views.view import FileView

    kinds: dict[Hashable, Any] | None = {} if len(sources) > 1 else None
    return [FileView(each, stamps, kinds) if isinstance(each, str) else each for each in sources]


def is_plain(sources: Sequence[Source], options: SourceOptions) -> bool:
    """Whether the sources are one file or store, to be taken as it is."""
    single = len(sources) == 1 and isinstance(sources[0], str)
    return single and not (options.joins or options.selects or options.accuracy)


def view_of(
    parts: Sequence[Tree], options: SourceOptions, target_format: Format | None = None
) -> Tree:
    """Select from views that open on demand, combine them, and round. A failure closes all."""
    for each in xarray_trees(parts):
        each.target_format = each.target_format or target_format
    combine = partial(_combined, options=options, target_format=target_format, given=len(parts))
    coordinates: Collection[str] = ()
    try:
        if options.accuracy and (options.variables is not None or options.drop):
            from chunkwright.views.rounding.view import coordinates_in

            # The files of a join are alike, and may be thousands.
            shown = parts[:1] if options.joins else parts
            coordinates = coordinates_in(shown, follow_links=options.follow_links)
        if options.selects:
            from chunkwright.views.select.sources import select

            tree = select(parts, options, combine)
        else:
            tree = combine(parts)
    except BaseException:
        for part in parts:
            part.close()
        raise
    cast("View", tree).recipe = [*map(_recipe_of, parts), repr(options)]
    return _rounded(tree, tree, options, target_format, coordinates) if options.accuracy else tree


def _rounded(
    tree: Tree,
    origin: str | Tree,
    options: SourceOptions,
    target_format: Format | None,
    coordinates: Collection[str] = (),
) -> Tree:
    from chunkwright.views.rounding.view import rounded

    assert options.accuracy is not None
    try:
        return rounded(
            tree,
            origin,
            options.accuracy,
            follow_links=options.follow_links,
            target_format=target_format,
            coordinates=coordinates,
        )
    except BaseException:
        tree.close()
        raise


def _recipe_of(part: Tree) -> object:
    where = part.location if is_remote(part.location) else os.path.realpath(part.location)
    return getattr(part, "recipe", None) or str(where)


def _combined(
    parts: Sequence[Tree], options: SourceOptions, target_format: Format | None, given: int
) -> Tree:
    if given == 1 and not options.joins:
        return parts[0]
    from chunkwright.views.combining import combine_parts

    return combine_parts(parts, options, target_format, given)


def _stamped(locations: list[str]) -> Stamps:
    inputs = Stamps()
    for location in (each for each in locations if not is_remote(each)):
        if not os.path.isfile(location) or os.path.exists(journal_path(os.path.realpath(location))):
            # Opening finishes a dead writer's commit, which must not pass for a later change.
            open_tree(location).close()
    inputs.add(map(absolute, locations))
    return inputs
