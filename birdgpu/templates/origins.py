"""Which recordings and templates hold the same bird, so that no fold is scored on what it was trained on.

`crossval`, the folds inside training and `Scores.folds` all get their protection from here.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import PurePath
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from birdgpu.core.files import StrPath
from birdgpu.core.words import counted
from birdgpu.formats.records import Recording, individual_of
from birdgpu.templates.table import TemplateTable

Indices = NDArray[np.intp]
Rows = TypeVar("Rows", bound="Origins")
Table = TypeVar("Table", bound=TemplateTable)

logger = logging.getLogger(__name__)

_XENO_CANTO = re.compile(r"(?<![a-z])xc[ _-]?(\d+)")
_BIRDNET_PREFIX = re.compile(r"^[01]\.\d{3,}_\d+_(?=.)")  # the confidence and the rank of a segment
_DATE_AT_END = re.compile(r"(?<!\d)(19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d([-_ t$]\d\d([-_.:]?\d\d){1,2})?$")
_TIME = r"(?:\d+h)?(?:\d+m)?\d+(?:\.\d+)?(?:ms|s|sec)|\d+\.\d+"
_TIME_RANGE = re.compile(rf"(.+?)[ _-]+({_TIME}|\d+(?=[_-](?:{_TIME})$))(?:[_-]|_?to_?)({_TIME})(?![\da-z.])")
_INTEGER_RANGE = re.compile(r"(.+?)[ _-]+(\d+)[_-](\d+)")
_PART = r"(?:chunk|clip|cut|part|seg|segment|slice|split|window)[ _-]?"
_COUNTER = re.compile(rf"(.+?)[ _.-]+(?:{_PART})?\(?(\d+)(?:\.\d+)?(?:ms|s)?\)?")
_MAX_COUNTER = 999  # after a plain word; a larger number is an archive's or a recorder's own

_PERFECT = 0.9998  # a template's score on its own recording is 1, within the engines' 1e-4
_PERFECT_SHARE = 0.9  # of a source's templates; a plain whistle can match perfectly by chance


def clip_sources(recordings: Sequence[Recording]) -> list[str]:
    """Return, for each recording, the name of the source that it was cut from or is, or else "".

    A name shows its source by a xeno-canto number, or by a stem before a time range or a counter. A counter
    alone may just number separate recordings, so it does not count after a stem that names the species or
    the whole collection, or whose files the labels give to different individuals.

    >>> names = "XC12_0 XC12-b 0.912_3_dawn_6.0s_9.0s dawn_12.5-14.0 site4_0 site4_1 wren_01 wren_02 file003"
    >>> clip_sources([Recording(PurePath(f"{name}.wav"), ("wren",)) for name in names.split()])
    ['xc12', 'xc12', 'dawn', 'dawn', 'site4', 'site4', '', '', '']
    """
    names = [_name_of(recording.path) for recording in recordings]
    sources = [_stated_source(name) for name in names]
    stems = _counter_stems({row: name for row, name in enumerate(names) if not sources[row]})
    classes: dict[Hashable, set[int]] = defaultdict(set)
    for row, recording in enumerate(recordings):
        classes[_class_of(recording)].add(row)
    for stem, rows in stems.items():
        if not _is_numbering(stem, rows, recordings, classes):
            for row in rows:
                sources[row] = stem
    known = set(sources)
    return [source or name * (name in known) for source, name in zip(sources, names, strict=True)]


def _name_of(path: StrPath) -> str:
    return PurePath(path).stem.casefold()


def _class_of(recording: Recording) -> Hashable:
    return recording.species or recording.path.parent


def _stated_source(name: str) -> str:
    """Return the source that a name shows beyond doubt, or ""."""
    if number := _XENO_CANTO.search(name):
        return f"xc{int(number[1])}"
    rest = _BIRDNET_PREFIX.sub("", name)
    if (clip := _TIME_RANGE.match(rest)) and _is_range(clip[2], clip[3]):
        return clip[1]
    return rest if rest != name else ""


def _is_range(start: str, end: str) -> bool:
    """Two numbers without a unit may also be coordinates, so they must at least be in order."""
    return start[-1].isalpha() or end[-1].isalpha() or float(start) < float(end)


def _counter_stems(names: dict[int, str]) -> dict[str, list[int]]:
    """Return the rows of each stem that comes before a counter, or before a range of whole numbers."""
    names = {row: name for row, name in names.items() if not _DATE_AT_END.search(name)}
    ranges = defaultdict(list)
    for row, name in names.items():
        if (clip := _INTEGER_RANGE.fullmatch(name)) and not _DATE_AT_END.search(name[: clip.end(2)]):
            ranges[clip[1]].append((row, int(clip[2]), int(clip[3])))
    stem_of = {
        row: stem
        for stem, clips in ranges.items()
        if all(start < end for _, start, end in clips) and 1 < len(clips) == len({clip[1] for clip in clips})
        for row, _, _ in clips
    }
    stems = defaultdict(list)
    for row, name in names.items():
        if row in stem_of:
            stems[stem_of[row]].append(row)
        elif (clip := _COUNTER.fullmatch(name)) and (_has_digit(clip[1]) or int(clip[2]) <= _MAX_COUNTER):
            stems[clip[1]].append(row)
    return stems


def _is_numbering(
    stem: str, rows: list[int], recordings: Sequence[Recording], classes: dict[Hashable, set[int]]
) -> bool:
    files = [recordings[row] for row in rows]
    birds = {(file.species, file.individual) for file in files if file.individual}
    if (
        len(files) == len(recordings)
        or len(birds) > len({species for species, _ in birds})
        or _letters(stem) in {_letters(name) for file in files for name in file.species}
    ):
        return True
    # Recorders and archives put digits in their names. A plain word may be a prefix or a species' code.
    own_classes = [classes[key] for key in set(map(_class_of, files))]
    return not _has_digit(stem) and (
        2 * len(files) > len(recordings) or any(members.issubset(rows) for members in own_classes)
    )


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold())


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


@dataclass(frozen=True, eq=False)
class Origins:
    """Where each of some recordings comes from. `groups` joins all that may hold the same bird."""

    recordings: tuple[Recording, ...]
    digests: tuple[str, ...]  # "" where the file could not be read
    sources: tuple[str, ...]  # from `clip_sources`
    copies: Indices  # equal for recordings that hold the very same sound
    groups: Indices  # equal for copies, for clips of one source, and for recordings of one individual

    def __len__(self) -> int:
        return len(self.recordings)

    def tied(self, pairs: Iterable[tuple[int, int]]) -> Self:
        """Make copies of the two rows of each pair."""
        copies = link((self.copies + 1).tolist(), pairs=pairs)
        return replace(self, copies=copies, groups=link((self.groups + 1).tolist(), (copies + 1).tolist()))

    def owners(self, templates: TemplateTable) -> Indices:
        """Return the group that each template was cut from, or -1 if it is none of these.

        Of a clip and its whole recording, either may be among these and the other the template's source.
        """
        groups: dict[Hashable, int] = {}
        for recording, digest, source, group in zip(
            self.recordings, self.digests, self.sources, self.groups.tolist(), strict=True
        ):
            keys = _origin_keys(digest, str(recording.path), recording.individual, [source])
            groups |= dict.fromkeys(keys, group)

        @cache
        def owner(digest: str, path: str, individual: str) -> int:
            name = _name_of(path)
            sources = [_stated_source(name), name, *_counter_stems({0: name})]
            return next(
                (groups[k] for k in _origin_keys(digest, path, individual, sources) if k in groups), -1
            )

        return np.array(
            [*map(owner, templates.source_digests, templates.sources, templates.individuals)], np.intp
        )

    def training_rows(self, held_out: Indices) -> Indices:
        """Return the rows that share a group with none of the `held_out` ones."""
        return np.flatnonzero(~np.isin(self.groups, self.groups[held_out]))


def origins_of(recordings: Sequence[Recording], digests: Sequence[str], named: int | None = None) -> Origins:
    """Group recordings by their individuals, their digests, and the sources that their names show.

    With `named`, only the names of that many are read, since the rest are not the user's.
    """
    distinct = {recording.path: recording for recording in recordings[:named]}
    source_of = dict(zip(distinct, clip_sources(list(distinct.values())), strict=True))
    sources = [source_of.get(recording.path, "") for recording in recordings]
    groups = link([recording.individual for recording in recordings], sources, digests)
    return Origins(tuple(recordings), tuple(digests), tuple(sources), link(digests), groups)


def log_clip_groups(origins: Origins) -> None:
    """Say which clips were grouped by their names."""
    clips = defaultdict(list)
    for recording, source in zip(origins.recordings, origins.sources, strict=True):
        clips[source].append(recording.path.name)
    if shared := [names for source, names in clips.items() if source and len(names) > 1]:
        logger.info(
            "the names of %s clips show %s, and the clips of a source stay in one fold, such as %s",
            f"{sum(map(len, shared)):,}",
            counted(len(shared), "common source"),
            " and ".join(shared[0][:2]),
        )


def _origin_keys(digest: str, path: str, individual: str, sources: Sequence[str]) -> Sequence[Hashable]:
    """Return what ties sound to its origin, the surest first. Names are tagged, to equal no individual."""
    keys = digest and individual_of(digest), path and ("path", PurePath(path)), individual
    return [key for key in keys if key] + [("source", source) for source in sources if source]


def link(*labellings: Sequence[Hashable], pairs: Iterable[tuple[int, int]] = ()) -> Indices:
    """Number the groups of rows that share a label in any labelling, or make one of the `pairs`.

    An empty label links nothing.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count, edges = len(labellings[0]), list(pairs)
    for labels in labellings:
        first: dict[Hashable, int] = {}
        edges += [(row, first.setdefault(label, row)) for row, label in enumerate(labels) if label]
    ends = np.array(edges, np.intp).reshape(-1, 2).T
    graph = coo_array((np.ones(len(edges)), tuple(ends)), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(np.intp)


def mask_own_matches(scores: NDArray[np.float32], groups: Indices, owners: Indices) -> None:
    """Replace, in place, each template's scores on its own individual by its best score on any other.

    A template matches its own recording perfectly, which no new recording will do.
    """
    order = np.argsort(owners, kind="stable")
    starts, ends = (np.searchsorted(owners[order], groups, side) for side in ("left", "right"))
    counts = ends - starts
    columns = order[np.arange(counts.sum()) + np.repeat(ends - counts.cumsum(), counts)]
    own = np.repeat(np.arange(len(groups)), counts), columns
    scores[own] = 0
    scores[own] = scores.max(axis=0, initial=0)[columns]


def row_batches(rows: Indices, width: int) -> list[Indices]:
    """Split rows so that a batch of this many columns takes about 128 MB at most."""
    return np.array_split(rows, len(rows) * width // 2**25 + 1)


def exact_copies(
    origins: Origins, rows: Indices, templates: TemplateTable, read: Callable[[Indices], NDArray[np.float32]]
) -> list[tuple[int, int]]:
    """Return a row and a template for each recording that holds the very sound of a source outside its group.

    Their bytes differ after new tags, or a change from WAV to FLAC. `read` returns the scores of some rows.
    """
    from scipy.sparse import csr_array

    sources = link(list(zip(templates.source_digests, templates.sources, strict=True)))
    _, firsts, sizes = np.unique(sources, return_index=True, return_counts=True)
    shares = csr_array((1 / sizes[sources], (np.arange(len(templates)), sources)))
    owners = origins.owners(templates)[firsts]
    copies: list[tuple[int, int]] = []
    for batch in row_batches(rows, len(templates)):
        down, across = (csr_array(read(batch) >= _PERFECT) @ shares >= _PERFECT_SHARE).nonzero()
        untied = origins.groups[batch[down]] != owners[across]
        copies += zip(batch[down][untied].tolist(), firsts[across][untied].tolist(), strict=True)
    return copies


def tie_to_sources(
    origins: Rows, templates: TemplateTable, copies: Sequence[tuple[int, int]], tables: Sequence[Table]
) -> tuple[Rows, list[Table]]:
    """Tie `exact_copies` to their sources. In `tables`, a copy replaces a source outside the rows."""
    owners, pairs, digests = origins.owners(templates), [], {}
    first_rows = np.unique(origins.groups, return_index=True)[1]
    row_of = {digest: row for row, digest in enumerate(origins.digests) if digest}
    for row, column in copies:
        digest = templates.source_digests[column]
        if owners[column] < 0:
            digests[digest, templates.sources[column]] = origins.digests[row]
        else:
            pairs.append((row, row_of.get(digest, first_rows[owners[column]])))

    def renamed(table: Table) -> Table:
        sources = zip(table.source_digests, table.sources, strict=True)
        return replace(table, source_digests=tuple(digests.get(source, source[0]) for source in sources))

    return origins.tied(pairs), [*map(renamed, tables)]
