"""From a dataset to a bank. `templates`, and every template set of training, are chosen and cut here."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from birdgpu.core.errors import BirdgpuError, UsageError
from birdgpu.core.files import StrPath, check_output, refuse_input_as_output
from birdgpu.core.resources import (
    DECODE_TIMEOUT_S,
    Device,
    Progress,
    Resources,
    check_device,
    device_name,
    device_number,
    no_progress,
    require_torch,
)
from birdgpu.formats.memory import TableLike
from birdgpu.formats.names import listed
from birdgpu.formats.records import Dataset, Recording
from birdgpu.pipeline.audio_file import AudioFile, locate
from birdgpu.pipeline.dataset import as_dataset
from birdgpu.pipeline.extractor import Extractor
from birdgpu.pipeline.runner import Runner
from birdgpu.pipeline.store import ResultStore, work_folder
from birdgpu.spectrogram.settings import PRESETS, VIEWS, Settings
from birdgpu.templates.bank import Bank, Template, make_bank, save_bank
from birdgpu.templates.calls import Call, in_order_of_time
from birdgpu.templates.extractors import SOUND_ARRAYS, HeaderDurations, SoundExtractor, unpack_sounds
from birdgpu.templates.patches import default_levels
from birdgpu.templates.selection import (
    MAX_TEMPLATES,
    Quota,
    RecordingSelector,
    cap_templates,
    patch_quota,
    preference,
    species_share,
)
from birdgpu.templates.table import Flag

_CROWDED = 0.5  # of a species' templates

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cutting:
    """A bank, and what could not go into it."""

    bank: Bank
    unreadable: dict[str, str]  # the cause, by recording
    species_without_templates: tuple[str, ...]


def cut_templates(
    dataset: Dataset | TableLike,
    settings: Settings = PRESETS["default"],
    *,
    output: StrPath | None = None,
    audio_dir: StrPath | None = None,
    views: str | Sequence[str] | None = None,
    patches: bool = False,
    per_species: int | None = None,
    per_recording: int | None = None,
    recordings_per_individual: int | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    device: Device = None,
    decode_timeout_s: float = DECODE_TIMEOUT_S,
    progress: Progress = no_progress,
) -> Cutting:
    """Choose recordings of each species, and cut their calls into a bank.

    A species takes the `per_recording` strongest calls of one recording after another, each of another
    individual, until it has `per_species`. Recordings of one species come first, then those with nothing in
    the background, then the best in quality, then the shortest. A template belongs to every species of its
    recording. Each call gives one template for each of `views`, by default the linear one. `device` is a CUDA
    device to cut on.

    With `patches`, the bank has no calls, but the patches that the default model would choose among, at each
    resolution of `views` (by default both). The three limits default to those of `Quota`, or to the model's.

    The result does not depend on `threads`. An unreadable recording is logged, listed and skipped. A run with
    an `output` writes the bank there, and resumes from OUTPUT.work if it was interrupted.
    """
    limits = zip(vars(Quota()), (per_species, per_recording, recordings_per_individual), strict=True)
    quota = Quota(**(given := {name: limit for name, limit in limits if limit is not None}))
    views = distinct_views(views, patches)
    levels = default_levels(settings, views) if patches else ()
    calls = 0 if patches else min(quota.per_recording, quota.per_species)
    extractor = SoundExtractor(settings, views, calls, levels=levels, device=torch_device(device))
    with Runner(Resources(threads=threads, decode_timeout_s=decode_timeout_s, progress=progress)) as runner:
        dataset = as_dataset(dataset, audio_dir, runner.resources)
        runner.warm_up(recording.path for recording in dataset)
        name, recordings = dataset.path or "the dataset", dataset.recordings
        if not dataset.species_names:
            raise BirdgpuError(f'{name}: no recording has a species (fill in the "species" column)')
        if not any(recording.path.exists() for recording in dataset):
            raise BirdgpuError(
                f"{name}: none of its {len(dataset):,} recordings was found, such as {dataset[0].path} "
                "(--audio-dir says where they are)"
            )
        if patches:
            share = per_species or species_share(MAX_TEMPLATES, len(dataset.species_names))
            quota = replace(patch_quota(share, levels), **given)
        paths = [recording.path for recording in dataset]
        with bank_work_folder(output, [dataset.path, *paths], overwrite) as store:
            cutter = Cutter(recordings, locate(paths), extractor, runner, store)
            individuals = [recording.individual or row for row, recording in enumerate(dataset)]
            selectors = cutter.select(cutter.rows_by_species(range(len(dataset))), individuals, quota)
            runner.stop_decoders()
            unreadable = _report_faults(dataset, cutter.files)
            limit = MAX_TEMPLATES if patches and per_species is None else None
            if not len(bank := cap_templates(cutter.bank(selectors), limit)):
                cause = (
                    f"no calls were found {_band(settings)}"
                    if cutter.counts
                    else "no recording could be read"
                )
                store.clear()  # there is nothing to resume
                raise BirdgpuError(f"{name}: {cause}")
            if output is not None:
                store.check()
                save_bank(bank, output, overwrite=overwrite)
    without = tuple(sorted(set(dataset.species_names).difference(bank.species_names)))
    _advise(bank, without, {} if patches else selectors)
    return Cutting(bank, unreadable, without)


class Cutter:
    """Chooses and cuts template sets from some recordings, each of which it decodes at most once.

    `files` has one entry per recording, and is kept up to date with what the decoders find.
    """

    def __init__(
        self,
        recordings: Sequence[Recording],
        files: list[AudioFile],
        extractor: SoundExtractor,
        runner: Runner,
        store: ResultStore,
    ) -> None:
        self.recordings, self.files, self.extractor = recordings, files, extractor
        self.counts: dict[int, int] = {}
        """The number of sounds in each row that has been cut."""
        self._runner, self._store = runner, store
        self._durations: dict[int, float] = {}

    def rows_by_species(self, rows: Iterable[int]) -> dict[str, list[int]]:
        by_species = defaultdict(list)
        for row in rows:
            for name in self.recordings[row].species:
                by_species[name].append(row)
        return by_species

    def select(
        self,
        candidates: Mapping[str, Sequence[int]],
        individuals: Sequence[Hashable] | Mapping[int, Hashable],
        quota: Quota,
    ) -> dict[str, RecordingSelector]:
        """Fill each species' quota from its candidate rows, cutting in rounds until none wants more."""
        # Lengths decide only who is left out, so no header is read for a species that takes all its rows.
        crowded = {
            name
            for name, rows in candidates.items()
            if not quota.takes_all([individuals[row] for row in rows])
        }
        self._read_headers({row for name in crowded for row in candidates[name]})
        selectors = {}
        for name, rows in candidates.items():
            durations = self._durations if name in crowded else dict.fromkeys(rows, 0.0)
            readable = filter(durations.__contains__, rows)
            order = sorted(readable, key=lambda row: preference(self.recordings[row], durations[row]))
            selectors[name] = RecordingSelector({row: individuals[row] for row in order}, quota)
        while wanted := [(selector, row) for selector in selectors.values() for row in selector.wanted()]:
            cut = self.extract(self.extractor, {row for _, row in wanted}.difference(self.counts))
            stored = self._store.read(self.extractor, [self.files[row] for row in cut], "view_counts")
            self.counts |= {row: len(arrays["view_counts"]) for row, arrays in zip(cut, stored, strict=True)}
            for selector, row in wanted:
                selector.take(row, self.counts.get(row, 0), self.files[row].digest)
        return selectors

    def bank(self, selectors: Mapping[str, RecordingSelector], *, shared: bool = True) -> Bank:
        """Return the selected templates, in order of row and time.

        A template belongs to all the species of its recording if `shared`, and else to those that took it.
        """
        return make_bank(self.extractor.settings, self._templates(selectors, shared))

    def _templates(self, selectors: Mapping[str, RecordingSelector], shared: bool) -> Iterator[Template]:
        takers: dict[int, dict[str, int]] = defaultdict(dict)
        for name, selector in selectors.items():
            for row, count in selector.taken.items():
                takers[row][name] = count
        rows = sorted(takers)
        stored = self._store.read(self.extractor, [self.files[row] for row in rows], *SOUND_ARRAYS)
        for row, arrays in zip(rows, stored, strict=True):
            recording, sounds, counts = self.recordings[row], unpack_sounds(arrays), takers[row]
            shares = [(recording.species, max(counts.values()))]
            for species, count in shares if shared else [((name,), count) for name, count in counts.items()]:
                labels = replace(recording, species=species)
                calls = (call for sound in in_order_of_time(sounds[:count]) for call in sound)
                yield from (template_of(call, labels, self.files[row].digest) for call in calls)

    def extract(self, extractor: Extractor, rows: Iterable[int]) -> list[int]:
        """Put these rows' results in the store, and return the rows that have one."""
        rows = sorted(row for row in rows if not self.files[row].error)
        if rows:
            files = self._runner.run(extractor, [self.files[row] for row in rows], self._store)
            for row, file in zip(rows, files, strict=True):
                self.files[row] = file
        return [row for row in rows if not self.files[row].error]

    def _read_headers(self, rows: set[int]) -> None:
        by_location = defaultdict(list)
        for row in sorted(rows.difference(self._durations)):
            if not self.files[row].error:
                by_location[self.files[row].location].append(row)
        files = [self.files[first] for first, *_ in by_location.values()]
        with closing(self._runner.results(HeaderDurations(), files)) as results:
            for result in results:
                for row in by_location[result.file.location]:
                    if result.file.error:
                        self.files[row] = result.file
                    else:
                        self._durations[row] = float(result.arrays["duration_s"][0])


@contextmanager
def bank_work_folder(
    output: StrPath | None, inputs: Iterable[object], overwrite: bool
) -> Iterator[ResultStore]:
    if output is not None:
        refuse_input_as_output(output, inputs)
        check_output(output, overwrite=overwrite)
    with work_folder(output) as store:
        yield store


def distinct_views(views: str | Sequence[str] | None, patches: bool = False) -> tuple[str, ...]:
    """Calls are cut at the settings' own resolution and patches at theirs, so only plain views will do."""
    if views is None:
        return VIEWS if patches else ("linear",)
    views = (views,) if isinstance(views, str) else tuple(dict.fromkeys(views))
    if not views or not set(views).issubset(VIEWS):
        raise UsageError(f"views must be one or more of {', '.join(VIEWS)}, not {list(views)}")
    return views


def torch_device(device: Device) -> str | None:
    if (number := device_number(device)) is not None:
        check_device(number)
    if name := device_name(device):
        require_torch(name)
    return name


def template_of(call: Call, recording: Recording, digest: str, flags: int = 0) -> Template:
    """Return a call as a template of all the species of its recording, whose `digest` is given."""
    return Template(
        pixels=call.pixels,
        row=call.row,
        view=call.view,
        species=recording.species,
        source=os.fspath(recording.path),
        source_digest=digest,
        individual=recording.individual,
        box=call.box,
        strength=call.strength,
        flags=flags | Flag.STEADY.value * call.steady | Flag.AT_BAND_EDGE.value * call.at_band_edge,
    )


def _report_faults(dataset: Dataset, files: Sequence[AudioFile]) -> dict[str, str]:
    """Log the recordings that were cut short or are unreadable, and return the latter."""
    causes = {}
    for recording, file in zip(dataset, files, strict=True):
        if file.truncated:
            logger.warning("%s: used as far as it could be read: %s", recording.path, file.truncated)
        if file.error:
            causes[file.name], error = file.error, f"{recording.path}: {file.error}"
            place, hint = "", " (see --audio-dir)"
            if recording.row is not None:
                place = f"{dataset.path}, row {recording.row}: "
                hint = " (paths are relative to the table, or to --audio-dir)"
            logger.warning("%s%s%s", place, error, hint * (file.error == "no such file"))
    return causes


def _band(settings: Settings) -> str:
    return f"between {settings.low_hz:g} and {settings.high_hz:g} Hz; choose another band with --band"


def _advise(bank: Bank, without: Sequence[str], selectors: Mapping[str, RecordingSelector]) -> None:
    if without:
        logger.warning(
            "no templates for %s (no readable recording has a call %s)",
            listed(without, limit=len(without)),
            _band(bank.settings),
        )
    for advice in band_advice(bank):
        logger.warning("%s", advice)
    if short := sorted(species for species, selector in selectors.items() if selector.passed_over):
        logger.info(
            "too few individuals to reach the target for %s (--recordings-per-individual takes more of each)",
            listed(short),
        )


def band_advice(bank: Bank) -> Iterator[str]:
    """Yield a sentence for each edge of the band at which most templates of some species have their peak."""
    settings = bank.settings
    totals = Counter(name for names in bank.species for name in names)
    at_edge = bank.flags & Flag.AT_BAND_EDGE.value != 0
    lower = np.zeros(len(bank), bool)
    for j in np.flatnonzero(at_edge).tolist():
        lower[j] = bank.rows[j] + bank.pixels[j].sum(axis=1).argmax() < settings.rows / 2
    below = [name for name in ("default", "low") if PRESETS[name].low_hz < settings.low_hz]
    above = [name for name in ("default", "ultrasonic") if PRESETS[name].high_hz > settings.high_hz]
    for edge, hz, there, presets in (
        ("lower", settings.low_hz, at_edge & lower, below),
        ("upper", settings.high_hz, at_edge & ~lower, above),
    ):
        counts = Counter(name for j in np.flatnonzero(there).tolist() for name in bank.species[j])
        if crowded := sorted(name for name, count in counts.items() if count >= _CROWDED * totals[name]):
            cure = f"--preset {presets[0]}" if presets else "a wider --band"
            yield (
                f"templates crowd the band's {edge} edge at {hz:g} Hz for {listed(crowded)} "
                f"(if those are calls and not noise, use {cure})"
            )
