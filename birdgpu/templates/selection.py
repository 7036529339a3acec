"""Which recordings give a species its templates. Does not read audio."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from birdgpu.core.errors import UsageError
from birdgpu.formats.records import Recording
from birdgpu.templates.bank import Bank
from birdgpu.templates.origins import Indices
from birdgpu.templates.patches import MAX_PATCHES, Level

MAX_TEMPLATES = 40_000
"""The most patches that the default model chooses among."""

_SURPLUS = 4  # times a species' even share of the cap, since rare species leave theirs unused
_MIN_SOURCES = 10  # recordings that a species' patches come from, if it has so many
_UNRATED = 3.0  # the middle of the scale: an unrated recording beats one known to be poor


@dataclass(frozen=True)
class Quota:
    """How many calls to take. Each call gives one template per view."""

    per_species: int = 262
    per_recording: int = 30
    recordings_per_individual: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value < 1:
                raise UsageError(f"{name} must be 1 or more, not {value}")

    def takes_all(self, individuals: Sequence[Hashable]) -> bool:
        """Whether there is room for all calls of these recordings, given by their individuals."""
        of_one = max(Counter(individuals).values(), default=0)
        has_room = len(individuals) * self.per_recording <= self.per_species
        return has_room and of_one <= self.recordings_per_individual


def species_share(max_templates: int, species: int) -> int:
    """Return how many templates to cut per species, for `cap_templates` to choose from."""
    return math.ceil(_SURPLUS * max_templates / species)


def patch_quota(per_species: int, levels: Sequence[Level]) -> Quota:
    available = MAX_PATCHES * sum(len(level.sizes) for level in levels)
    return Quota(per_species, min(math.ceil(per_species / _MIN_SOURCES), available), _MIN_SOURCES)


def preference(recording: Recording, duration_s: float) -> tuple[int, bool, float, float, str, str]:
    """Sort key: fewest species, none in the background, best quality, shortest. Names break ties."""
    background = not set(recording.background_species) <= set(recording.species)
    quality = _UNRATED if recording.quality is None else recording.quality
    return len(recording.species), background, quality, duration_s, recording.path.name, str(recording.path)


class RecordingSelector:
    """Takes one species' recordings, best first.

    Ask for `wanted()`, cut those, and `take()` them, until nothing is wanted. A recording is wanted only if
    it is needed even when those before it give all they may, so none is decoded in vain. No choice depends on
    another species, or on the order in which recordings finish.
    """

    def __init__(self, individuals: Mapping[int, Hashable], quota: Quota) -> None:
        """`individuals` has the candidates by their keys, best first. Individuals take turns."""
        self.taken: dict[int, int] = {}
        """The number of calls to take from each recording, by its key."""
        self._quota = quota
        queues = defaultdict(list)
        for key, individual in individuals.items():
            queues[individual].append(key)
        order = round_robin([[], *queues.values()], len(individuals)).tolist()
        self._waiting = {key: individuals[key] for key in order}
        self._used: Counter[Hashable] = Counter()
        self._digests: set[str] = set()

    @property
    def missing(self) -> int:
        return self._quota.per_species - sum(self.taken.values())

    @property
    def passed_over(self) -> int:
        """Once nothing is wanted: the recordings that were needed, but whose individual was used up."""
        return len(self._waiting) if self.missing else 0

    def wanted(self) -> list[int]:
        count = -(-self.missing // self._quota.per_recording)
        used = self._used.copy()
        keys: list[int] = []
        for key, individual in self._waiting.items():
            if len(keys) == count:
                break
            if used[individual] < self._quota.recordings_per_individual:
                used[individual] += 1
                keys.append(key)
        return keys

    def take(self, key: int, calls: int, digest: str) -> None:
        """Record how many calls a wanted recording holds. A copy of one already taken gives none."""
        individual = self._waiting.pop(key)
        if calls and digest not in self._digests:
            self.taken[key] = min(calls, self._quota.per_recording, self.missing)
            self._used[individual] += 1
            self._digests.add(digest)


def round_robin(queues: Sequence[Sequence[int] | Indices], limit: int) -> Indices:
    """Take the first of every queue, then the second, and so on, until there are `limit` distinct entries."""
    entries = np.concatenate([np.asarray(queue, np.intp) for queue in queues])
    turns = np.concatenate([np.arange(len(queue)) for queue in queues])
    return np.array(list(dict.fromkeys(entries[turns.argsort(kind="stable")].tolist()))[:limit], np.intp)


def cap_templates(bank: Bank, limit: int | None) -> Bank:
    """Keep at most `limit` templates: even among species, then recordings and views, strongest first."""
    if limit is None or len(bank) <= limit:
        return bank
    sources: dict[str, dict[tuple[str, str], list[int]]] = defaultdict(lambda: defaultdict(list))
    for column in np.argsort(-bank.strengths, kind="stable").tolist():
        for name in bank.species[column] or ("",):
            sources[name][bank.sources[column], bank.views[column]].append(column)
    queues = [round_robin(list(by_source.values()), limit) for by_source in sources.values()]
    return bank.subset(np.sort(round_robin(queues, limit)))
