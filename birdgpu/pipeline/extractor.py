"""What a command asks of the pipeline: the work on each recording, and perhaps on each batch of images."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.typing import NDArray

from birdgpu.core.files import StrPath
from birdgpu.core.resources import Resources
from birdgpu.matching.engine import Image
from birdgpu.pipeline.audio_file import AudioFile
from birdgpu.spectrogram.pieces import Piece
from birdgpu.spectrogram.settings import Settings

Arrays = dict[str, NDArray[Any]]
"""One recording's result. Recordings have the same names and trailing shapes, and any number of rows."""


@dataclass(frozen=True, eq=False)
class Result:
    """It has no arrays if the file has an `error`."""

    file: AudioFile
    arrays: Arrays = field(default_factory=dict)


class Source(Protocol):
    """A recording, as a task sees it in its decoder."""

    file: AudioFile
    """With its digest. It gets its duration once its pieces have been read to the end."""

    def pieces(self, settings: Settings, path: StrPath | None = None) -> Iterator[Piece]:
        """Decode the recording, or another. Each piece restarts the timeout."""
        ...

    def keep_alive(self) -> None:
        """Restart the timeout, during other long work."""

    def send(self, piece: Piece, imaging: "Imaging") -> None:
        """Pass a piece on to the next batch."""


Task = Callable[[Source], Arrays]
"""Runs in a decoder process, to which it is pickled once per recording. Keep it and its imports small.

If its `hashes` is False, the file gets no digest, and the result cannot be stored.
"""


class Extractor:
    """What to compute for each recording. It is pickled to a cluster's workers before it is started."""

    activity = "recordings read"
    """What progress counts."""
    key = ""
    """Stands for all that decides a result besides the sound, including the version of the algorithm."""
    description = ""
    """Of the engine, once it has started."""
    compress = True
    """Whether stored arrays are compressed."""
    checksums = True
    """Whether they have checksums even if they are not."""
    device: str | None = None
    """The PyTorch device that its tasks use, if any."""

    def key_for(self, file: AudioFile) -> str:
        """Override this if the task differs between recordings."""
        return self.key

    def task(self, file: AudioFile) -> Task:
        raise NotImplementedError

    def start(self, resources: Resources) -> None:
        """Prepare what is too large to send, once in each process that runs the extractor."""

    def part_header(self) -> Mapping[str, Any]:
        """Return what else each part file holds: arrays as datasets, and other values as attributes."""
        return {}


@dataclass(frozen=True)
class Imaging:
    """The images that an engine needs. It is also the task that sends a recording's pieces for them."""

    settings: Settings
    views: tuple[str, ...]
    device: str | None = None  # a PyTorch device that makes them by the batch, or None for the decoders
    max_pieces: int = 1024  # in a batch

    def __call__(self, source: Source) -> Arrays:
        for piece in source.pieces(self.settings):
            source.send(piece, self)
        return {}


@dataclass(frozen=True, eq=False)
class Batch:
    """Pieces of any recordings, without their samples. A recording's pieces come in order."""

    locations: list[str]  # of each piece's recording
    pieces: list[Piece]
    images: dict[str, list[Image]]  # by view, one per piece


class Reducer(Protocol):
    """Turns the batches of one run into a result for each recording."""

    def submit(self, batch: Batch) -> Callable[[], None] | None:
        """Take in a batch, or queue it on a device and return the function that takes in the outcome.

        That function is called after the next batch has been submitted, so the device never runs dry.
        """

    def finish(self, file: AudioFile) -> Arrays:
        """Return the result of a recording whose pieces are all in, and forget it.

        If it has an `error`, it may have had any number of pieces, and the result is ignored.
        """
        ...


class BatchExtractor(Extractor):
    """An extractor that works on images, a batch at a time. `start` sets `imaging`.

    A recording's result holds the arrays of its task, if any, and those of the reducer.
    """

    activity = "recordings matched"
    imaging: Imaging

    def task(self, file: AudioFile) -> Task:
        return self.imaging

    def reducer(self) -> Reducer:
        """On a cluster, two threads each run one, and share the extractor."""
        raise NotImplementedError
