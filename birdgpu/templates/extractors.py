"""What cutting asks of the pipeline. Decoder processes import this module, so it imports little."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np

from birdgpu.core.box import Box
from birdgpu.core.hashing import key_of
from birdgpu.pipeline.audio_file import AudioFile
from birdgpu.pipeline.extractor import Arrays, Extractor, Source, Task
from birdgpu.spectrogram.levels import spectrogram_of
from birdgpu.spectrogram.settings import Settings
from birdgpu.spectrogram.waveform import waveform_at
from birdgpu.templates.boxes import BoxCuts, CutStatus, Mark, cut_boxes
from birdgpu.templates.calls import Call, CallFinder, Sound
from birdgpu.templates.patches import Level, PatchFinder

VERSION = 4
"""Raise it when a recording gives other templates than before."""


class HeaderDurations(Extractor):
    """The length in each file's header, which is good enough to sort by, or infinity if it gives none."""

    activity = "headers read"
    hashes = False  # so that a recording that is not chosen is never read whole

    def task(self, file: AudioFile) -> Task:
        return self

    def __call__(self, source: Source) -> Arrays:
        return {"duration_s": np.array([stated_duration_s(source.file.path)])}


def stated_duration_s(path: Path) -> float:
    """A file that the decoder refuses raises `UnreadableRecordingError`, with the decoder's cause."""
    if waveform := waveform_at(path):
        return waveform.duration_s
    import av

    from birdgpu.spectrogram.decoding import open_decoder
    from birdgpu.spectrogram.ffmpeg import open_container

    with open_decoder(path), path.open("rb") as file:
        # FFmpeg's own guess takes a few MP3s for MPEG video, and then makes up a length of hours.
        for name in None, "mp3":
            file.seek(0)
            with (
                suppress(av.FFmpegError),
                open_container(file, name, {"protocol_whitelist": "none"}) as container,
            ):
                if container.format.name != "mpeg" and container.duration:
                    return container.duration / av.time_base
    return math.inf


@dataclass(eq=False)
class SoundExtractor(Extractor):
    """A recording's best sounds, from one pass: calls and patches in turn, each strongest first."""

    settings: Settings
    views: tuple[str, ...]
    max_calls: int
    levels: tuple[Level, ...] = ()  # of the patches
    fingerprint: bool = False  # also keep what the search for copies needs
    device: str | None = None  # of PyTorch

    activity = "recordings cut"
    compress = False
    max_image_bytes = 0
    """The levels' images of a recording are kept for `StoredImages` if they take no more. This is no field,
    since results with and without them can stand in for each other."""

    def __post_init__(self) -> None:
        self.key = key_of("sounds", VERSION, self)

    def task(self, file: AudioFile) -> Task:
        return self

    def __call__(self, source: Source) -> Arrays:
        settings, fingerprints = self.settings, []
        calls = (
            CallFinder(settings, self.views, self.max_calls, retry_steady=True) if self.max_calls else None
        )
        patches = PatchFinder(settings, self.levels) if self.levels else None
        arrays: Arrays = {level.view: np.empty(0, np.float32) for level in self.levels}
        arrays["image_columns"] = np.zeros(1, np.int64)
        for piece in source.pieces(settings):
            if calls or patches:
                spectrogram = spectrogram_of(piece, settings, self.device)
            if calls:
                calls.update(piece, spectrogram)
            if patches:
                images = patches.update(piece, spectrogram)
                size = sum(images[level.view].nbytes for level in self.levels)
                if piece.is_whole and size <= self.max_image_bytes:
                    arrays |= {level.view: images[level.view].ravel() for level in self.levels}
                    arrays["image_columns"][0] = piece.columns
            if self.fingerprint:
                from birdgpu.spectrogram.same_sound import fingerprint_of

                fingerprints.append(fingerprint_of(piece, settings))
        in_turn = zip_longest(*(finder.sounds() for finder in (calls, patches) if finder))
        arrays |= pack_sounds(filter(None, chain.from_iterable(in_turn)))
        return arrays | {"fingerprint": np.vstack(fingerprints)} if fingerprints else arrays


class BoxExtractor(Extractor):
    """The templates of the boxes that are marked in each recording, by its location."""

    activity = "recordings cut"
    compress = False

    def __init__(
        self,
        boxes: Mapping[str, Sequence[Mark]],
        settings: Settings,
        views: Sequence[str],
        device: str | None,
    ) -> None:
        self._boxes, self._arguments = boxes, (settings, views, device)
        self.device = device

    def key_for(self, file: AudioFile) -> str:
        return key_of("boxes", VERSION, self._boxes[file.location], self._arguments)

    def task(self, file: AudioFile) -> Task:
        return partial(_cut_boxes, self._boxes[file.location], *self._arguments)


def _cut_boxes(
    boxes: Sequence[Mark], settings: Settings, views: Sequence[str], device: str | None, source: Source
) -> Arrays:
    return _pack_box_cuts(cut_boxes(source, boxes, settings, views, device))


class PatchExtractor(Extractor):
    """The patches of each recording's boxes, by its location, for `unpack_box_cuts`. See `PatchFinder`."""

    activity = "recordings cut"
    compress = False

    def __init__(
        self,
        boxes: Mapping[str, Sequence[Mark]],
        settings: Settings,
        levels: Sequence[Level],
        count: int | None = None,
        device: str | None = None,
    ) -> None:
        self._boxes, self._arguments = boxes, (settings, tuple(levels), count, device)
        self.device = device

    def key_for(self, file: AudioFile) -> str:
        return key_of("patches", VERSION, self._boxes[file.location], self._arguments)

    def task(self, file: AudioFile) -> Task:
        return partial(_cut_patches, self._boxes[file.location], *self._arguments)


def _cut_patches(
    marks: Sequence[Mark],
    settings: Settings,
    levels: Sequence[Level],
    count: int | None,
    device: str | None,
    source: Source,
) -> Arrays:
    finders = {
        channel: PatchFinder(settings, levels, [box for box, on in marks if on == channel], count)
        for channel in {channel for _, channel in marks}
    }
    channels = 0
    for piece in source.pieces(settings):
        channels = len(piece.samples)
        for channel, finder in finders.items():
            if (channel or 0) <= channels and finder.wants(piece):
                finder.update(piece, spectrogram_of(piece.on_channel(channel), settings, device))
    in_order = {channel: iter(finder.patches()) for channel, finder in finders.items()}
    cuts = []
    for box, channel in marks:
        cause = CutStatus.OUTSIDE_RECORDING if box.start_s >= source.file.duration_s else CutStatus.NO_SOUND
        cause = CutStatus.NO_CHANNEL if (channel or 0) > channels else cause
        patches = next(in_order[channel])
        cuts.append(BoxCuts(patches, [] if patches else [cause]))
    return _pack_box_cuts(cuts)


def _pack_box_cuts(cuts: Sequence[BoxCuts]) -> Arrays:
    fates = np.array([[status in cut.fates for status in CutStatus] for cut in cuts])
    return pack_sounds(cut.calls for cut in cuts) | {"fates": fates}


def unpack_box_cuts(arrays: Arrays) -> list[BoxCuts]:
    fates = ([status for status, has in zip(CutStatus, row, strict=True) if has] for row in arrays["fates"])
    return list(map(BoxCuts, unpack_sounds(arrays), fates))


SOUND_ARRAYS = "view_counts", "views", "places", "measures", "pixels"


def pack_sounds(sounds: Iterable[Sound]) -> Arrays:
    """Return the `SOUND_ARRAYS`. `view_counts` has a row per sound, and the next three a row per template."""
    sounds = list(sounds)
    calls = [call for sound in sounds for call in sound]
    places = [(*call.pixels.shape, call.row, call.column, call.steady, call.at_band_edge) for call in calls]
    return {
        "view_counts": np.array([len(sound) for sound in sounds], np.int64),
        "views": np.array([call.view for call in calls], "S40"),
        "places": np.array(places, np.int64).reshape(-1, 6),
        "measures": np.array([(call.strength, *vars(call.box).values()) for call in calls]).reshape(-1, 5),
        "pixels": np.concatenate(
            [np.empty(0), *(call.pixels for call in calls)], axis=None, dtype=np.float32
        ),
    }


def unpack_sounds(arrays: Arrays) -> list[Sound]:
    calls, end = [], 0
    columns = (arrays[name].tolist() for name in ("views", "places", "measures"))
    for view, (height, width, row, column, steady, at_edge), (strength, *box) in zip(*columns, strict=True):
        pixels = arrays["pixels"][end : (end := end + height * width)].reshape(height, width)
        calls.append(
            Call(pixels, view.decode(), row, column, Box(*box), strength, bool(steady), bool(at_edge))
        )
    in_order = iter(calls)
    return [list(islice(in_order, count)) for count in arrays["view_counts"].tolist()]
