"""Finding recordings that hold the same sound although their bytes differ."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, groupby

import numpy as np
from numpy.typing import NDArray

from birdgpu.core.files import StrPath
from birdgpu.core.hashing import key_of
from birdgpu.learning.examples import Examples, Indices
from birdgpu.learning.score_sources import ScoreSource, StoredScores
from birdgpu.pipeline.runner import Runner
from birdgpu.pipeline.store import ResultStore
from birdgpu.spectrogram.same_sound import Fingerprint, excerpt_of, holds_same_sound
from birdgpu.templates.bank import Bank
from birdgpu.templates.cutting import Cutter
from birdgpu.templates.extractors import SoundExtractor
from birdgpu.templates.origins import exact_copies, row_batches, tie_to_sources

logger = logging.getLogger(__name__)


def find_copies(
    examples: Examples,
    rows: Indices,
    banks: Sequence[Bank],
    scores: StoredScores,
    confirm: Callable[[Sequence["CopyCandidate"]], Sequence["CopyCandidate"]],
    given: Sequence[Bank],
) -> tuple[Examples, list[Bank]]:
    """Tie the copies among `rows`, which have been scored against `banks`, and return the `given` banks anew.

    Perfect scores show a copy with the same samples. For one that was trimmed or newly compressed, the scores
    give a candidate or two per recording, and `confirm` compares the waveforms.
    """
    compared: set[CopyCandidate] = set()
    for bank in banks:
        if exact := exact_copies(examples, rows, bank, partial(scores.read, ids=bank.ids)):
            copy, original = examples.recordings[exact[0][0]].path, bank.sources[exact[0][1]] or "a template"
            _warn_of_copies(len({row for row, _ in exact}), copy, original)
            examples, given = tie_to_sources(examples, bank, exact, given)
        while True:  # with two copies tied, a third becomes their nearest neighbour
            evidence = examples, rows, bank, scores
            every = dict.fromkeys([*by_templates(*evidence), *by_profile(*evidence, scores.duration_s)])
            copies = confirm(plausible([c for c in every if c not in compared], examples, bank, scores))
            compared.update(every)
            if not (pairs := sorted({(min(c.row, c.other), max(c.row, c.other)) for c in copies})):
                break
            original_row, copy_row = pairs[0]
            paths = (examples.recordings[row].path for row in (copy_row, original_row))
            _warn_of_copies(len({later for _, later in pairs}), *paths)
            examples = examples.tied(pairs)
    return examples, list(given)


def _warn_of_copies(count: int, copy: StrPath, original: StrPath) -> None:
    logger.warning(
        "%d recording(s) hold the same sound as another file, and count as copies, such as %s of %s",
        *(count, copy, original),
    )


_ALIKE = 0.8  # a lower best score makes no candidate
_PROFILE_TEMPLATES = 512
_COPY_MEDIAN = 0.9  # a moment's templates score over 0.95 on a copy, even one that is heavily compressed
_MIN_NEARBY = 4  # templates within a candidate's reach, for their median to count


@dataclass(frozen=True)
class CopyCandidate:
    """The example at `other` may hold the sound that the one at `row` has within `reach_s` of `at_s`."""

    row: int
    other: int
    at_s: float = field(compare=False)
    reach_s: float = field(default=1.0, compare=False)


def by_templates(
    examples: Examples, rows: Indices, bank: Bank, source: ScoreSource
) -> Iterator[CopyCandidate]:
    """Find candidates by the votes of a recording's templates. This finds short excerpts."""
    owners = examples.owners(bank)
    best, best_rows = np.full(len(bank), _ALIKE, np.float32), np.full(len(bank), -1)
    for some in row_batches(rows, len(bank)):
        scores = source.read(some, bank.ids) * (examples.groups[some, None] != owners)
        highest = scores.max(axis=0)
        best_rows = np.where(highest > best, some[scores.argmax(axis=0)], best_rows)
        best = np.maximum(best, highest)
    row_of = {examples.digests[row]: row for row in rows.tolist()}
    origins = np.array([row_of.get(digest, -1) for digest in bank.source_digests])
    for row in np.unique(origins[(origins >= 0) & (best_rows >= 0)]).tolist():
        columns = np.flatnonzero((origins == row) & (best_rows >= 0))
        other = np.bincount(best_rows[columns]).argmax()
        closest = columns[(best[columns] * (best_rows[columns] == other)).argmax()]
        yield CopyCandidate(row, int(other), float(bank.boxes[closest, :2].mean()))


def by_profile(
    examples: Examples, rows: Indices, bank: Bank, source: ScoreSource, duration_s: NDArray[np.floating]
) -> Iterator[CopyCandidate]:
    """Pair each recording with its nearest neighbour by scores. Neither need have given templates."""
    profiles = source.read(rows, bank.ids[:: -(-len(bank) // _PROFILE_TEMPLATES)])
    profiles = profiles - profiles.mean(axis=0)
    profiles -= profiles.mean(axis=1, keepdims=True)
    profiles /= np.linalg.norm(profiles, axis=1, keepdims=True).clip(1e-9)
    groups = examples.groups[rows]
    for some in row_batches(np.arange(len(rows)), len(rows)):
        likeness = np.where(groups[some, None] == groups, -2, profiles[some] @ profiles.T)
        for pair in zip(rows[some].tolist(), rows[likeness.argmax(axis=1)].tolist(), strict=True):
            shorter, longer = sorted(pair, key=lambda row: (duration_s[row], row))
            if examples.groups[shorter] != examples.groups[longer]:
                # A copy that is the nearest neighbour shares much of the sound, and not only a moment.
                middle_s = float(duration_s[shorter]) / 2
                yield CopyCandidate(shorter, longer, middle_s, max(middle_s / 2, 1.0))


def plausible(
    candidates: Sequence[CopyCandidate], examples: Examples, bank: Bank, source: ScoreSource
) -> list[CopyCandidate]:
    """Leave out the candidates whose moment gave many templates that match the other recording poorly."""
    if not candidates:
        return []
    by_source, middles_s = defaultdict(list), bank.boxes[:, :2].mean(axis=1)
    for column, digest in enumerate(bank.source_digests):
        by_source[digest].append(column)
    by_other = defaultdict(list)
    for candidate in candidates:
        own = np.array(by_source[examples.digests[candidate.row]], np.intp)
        if len(nearby := own[abs(middles_s[own] - candidate.at_s) < candidate.reach_s]) >= _MIN_NEARBY:
            by_other[candidate.other].append((candidate, nearby))
    unlike = set()
    for others in row_batches(np.array(sorted(by_other), np.intp), len(bank)):
        for other, scores in zip(others.tolist(), source.read(others, bank.ids), strict=True):
            unlike |= {pair for pair, nearby in by_other[other] if np.median(scores[nearby]) < _COPY_MEDIAN}
    return [candidate for candidate in candidates if candidate not in unlike]


def confirmed(
    candidates: Sequence[CopyCandidate], cutter: Cutter, runner: Runner, store: ResultStore
) -> list[CopyCandidate]:
    """Return the candidates whose waveforms agree.

    A recording that was cut has its fingerprint from that pass, and the others are decoded for theirs now.
    """
    settings = cutter.extractor.settings
    uncut = SoundExtractor(settings, (), max_calls=0, fingerprint=True)
    uncut.activity = "recordings fingerprinted"
    cutter.extract(
        uncut, {row for pair in candidates for row in (pair.row, pair.other)} - cutter.counts.keys()
    )
    # Scores can stand in for a file that is gone, which then has no fingerprint.
    candidates = [
        pair for pair in candidates if not (cutter.files[pair.row].error or cutter.files[pair.other].error)
    ]

    def fingerprints(rows: Iterable[int]) -> Iterator[Fingerprint]:
        for is_cut, run in groupby(rows, cutter.counts.__contains__):
            files = [cutter.files[row] for row in run]
            for arrays in store.read(cutter.extractor if is_cut else uncut, files, "fingerprint"):
                yield arrays["fingerprint"]

    ours, theirs = fingerprints(c.row for c in candidates), fingerprints(c.other for c in candidates)
    tasks = (
        (excerpt_of(own, pair.at_s, settings), other)
        for pair, own, other in zip(candidates, ours, theirs, strict=True)
    )
    pairs = [
        (cutter.files[pair.row].digest, cutter.files[pair.other].digest, pair.at_s) for pair in candidates
    ]
    if (arrays := store.get(key := key_of("copies", uncut.key, pairs))) is None:
        arrays = {"is_copy": np.zeros(len(candidates), bool)}
        with closing(runner.map(_compare, tasks, store)) as results:
            for done, (index, is_copy) in enumerate(results, 1):
                runner.resources.progress("possible copies compared", done, len(candidates))
                arrays["is_copy"][index] = is_copy
        store.put(key, arrays)
    return list(compress(candidates, arrays["is_copy"]))


def _compare(pair: tuple[Fingerprint, Fingerprint]) -> bool:
    return holds_same_sound(*pair)
