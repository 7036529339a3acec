"""What runs in a decoder's own process, where a crash or a hang costs one recording and no more."""

import errno
import fcntl
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from birdgpu.core.errors import BirdgpuError, UnreadableRecordingError
from birdgpu.core.files import StrPath
from birdgpu.core.hashing import digest_file
from birdgpu.core.resources import require_torch
from birdgpu.matching.engine import Image
from birdgpu.matching.inputs import check_images
from birdgpu.pipeline.audio_file import AudioFile, stamped
from birdgpu.pipeline.extractor import Imaging, Result, Task
from birdgpu.spectrogram.pieces import Piece, PieceStream
from birdgpu.spectrogram.settings import Settings
from birdgpu.spectrogram.stft import padded_length
from birdgpu.spectrogram.views import images_of

_LARGE_FILE = 10_000_000
_MIN_BYTES_PER_SECOND = 1e6  # of hashing
_HEARTBEAT_S = 0.25
_HELD_COLUMNS = 6000  # about five recordings of 30 s
_READ_AHEAD = 4096  # bytes

Place = tuple[str, int]
"""The path of shared memory, and the first sample to write."""


class DecodedPiece(NamedTuple):
    """A piece on its way to a batch. Without images, it asks for room for its samples in shared memory."""

    location: str
    piece: Piece  # without its samples
    shape: tuple[int, ...]  # of the samples
    images: dict[str, Image] | None


class Delivery(NamedTuple):
    """What a decoder has made since its last. Messages wake the parent, so recordings share one."""

    pieces: list[DecodedPiece]
    results: list[Result]
    patience_s: float  # beyond the timeout, for the next message


class Channel:
    """Pickled messages over a socket. Arrays travel beside the pickle, and are copied only by the kernel."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._ahead = b""  # read along with earlier bytes, so that a small message takes one system call

    def send(self, message: object) -> None:
        arrays: list[pickle.PickleBuffer] = []
        body = pickle.dumps(message, 5, buffer_callback=arrays.append)
        head = pickle.dumps((body, [array.raw().nbytes for array in arrays]))
        self.socket.sendall(len(head).to_bytes(8) + head)
        for array in arrays:
            self.socket.sendall(array.raw())

    def receive(self, waits: int = 1) -> Any:
        """Raise `TimeoutError` once the socket's own timeout has run out so many times in a row."""
        length = int.from_bytes(self._fill(bytearray(8), waits))
        body, sizes = pickle.loads(self._fill(bytearray(length), waits))
        return pickle.loads(body, buffers=[self._fill(np.empty(size, np.uint8), waits) for size in sizes])

    def _fill(self, buffer: Any, waits: int) -> Any:
        rest, waited = memoryview(buffer), 0
        while rest:
            try:
                if not self._ahead and len(rest) >= _READ_AHEAD:
                    count = self.socket.recv_into(rest, 0, socket.MSG_WAITALL)
                else:
                    ahead = self._ahead or self.socket.recv(_READ_AHEAD)
                    count = min(len(ahead), len(rest))
                    rest[:count], self._ahead = ahead[:count], ahead[count:]
            except BlockingIOError:
                if (waited := waited + 1) >= waits:
                    raise TimeoutError from None
                continue
            if not count:
                raise EOFError
            rest, waited = rest[count:], 0
        return buffer


def serve(descriptor: int) -> None:
    """Answer each list of `(task, file)` with deliveries. A task without a file is only imported.

    The name of a PyTorch device asks for that device to be started.
    """
    # The parent holds the other end of standard input. When that closes, SIGIO ends even a hung process.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    # Now, while the parent reads its bank, and so that a slow import is not taken for a recording that hangs.
    for module in ("numpy.fft", "soundfile", "soxr", "birdgpu.spectrogram.ffmpeg"):
        with suppress(ImportError):  # a task may need no audio library
            import_module(module)
    channel = Channel(socket.socket(fileno=descriptor))

    def hand_over(delivery: Delivery, write: Callable[[Place], None] | None) -> None:
        channel.send(delivery)
        if write is not None:
            write(channel.receive())
            channel.send(None)

    with suppress(EOFError, ConnectionError):
        while True:
            try:
                if isinstance(message := channel.receive(), str):
                    require_torch(message)
                    channel.send(None)
                else:
                    DecoderSource(hand_over).run(message)
            except BirdgpuError as error:  # no fault of a recording's, so it ends the run
                channel.send(error)


class DecoderSource:
    """Runs tasks. `hand_over` takes each delivery, and finds a place for its samples if it has any."""

    file: AudioFile

    def __init__(self, hand_over: Callable[[Delivery, Callable[[Place], None] | None], None]) -> None:
        self._hand_over, self._last_sent = hand_over, time.monotonic()
        self._pieces: list[DecodedPiece] = []
        self._samples: list[tuple[NDArray[np.float32], int]] = []  # channels, each with its padded length
        self._columns = 0
        self._partly_sent = False  # the present recording
        self._results: list[Result] = []

    def run(self, jobs: Sequence[tuple[Task, AudioFile | None]]) -> None:
        for task, file in jobs:
            if file is not None:
                self._run_one(task, file)
        if self._results or jobs[-1][1] is None:
            self._deliver()

    def _run_one(self, task: Task, file: AudioFile) -> None:
        self._partly_sent = False
        try:
            # Stamp, digest, sound: in this order, a change at any moment shows in the next run.
            self.file = stamped(file)
            if not self.file.digest and getattr(task, "hashes", True):
                if self.file.size > _LARGE_FILE:
                    self._deliver(self.file.size / _MIN_BYTES_PER_SECOND)
                self.file = replace(self.file, digest=digest_file(file.location))
            arrays = task(self)
            self._results.append(Result(self.file, arrays))
        except UnreadableRecordingError as error:
            self._results.append(Result(file.unreadable(error.cause)))
        except BirdgpuError:
            raise
        except Exception as error:  # whatever one file does to a decoding library, the run continues
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                cause = f"a temporary file cannot be written: {error.strerror}"
                raise BirdgpuError(f"{cause} (free some room, or set TMPDIR)") from error
            self._results.append(
                Result(file.unreadable(f"the decoder failed ({type(error).__name__}: {error})"))
            )
        # After a crash the parent tries unfinished recordings again, which must not repeat any piece.
        if self._partly_sent or self._columns >= _HELD_COLUMNS or self._is_due():
            self._deliver()

    def pieces(self, settings: Settings, path: StrPath | None = None) -> Iterator[Piece]:
        stream = PieceStream(self.file.path if path is None else path, settings)
        for piece in stream:
            self.keep_alive()
            yield piece
        if path is None:
            self.file = replace(
                self.file,
                duration_s=stream.duration_s,
                native_rate=stream.native_rate,
                truncated=stream.truncated or "",
            )

    def keep_alive(self) -> None:
        if self._is_due():
            self._deliver()

    def send(self, piece: Piece, imaging: Imaging) -> None:
        bare = replace(piece, samples=None)  # type: ignore[arg-type]
        images = host_images(piece, imaging) if imaging.device is None else None
        self._pieces.append(DecodedPiece(self.file.location, bare, piece.samples.shape, images))
        if images is None:
            self._samples += [(row, padded_length(len(row), imaging.settings)) for row in piece.samples]
        self._columns += piece.columns * (1 if images else len(piece.samples))
        if len(self._pieces) >= imaging.max_pieces // 4 or (
            not piece.last and self._columns >= _HELD_COLUMNS
        ):
            self._deliver()

    def _deliver(self, patience_s: float = 0.0) -> None:
        finished = {result.file.location for result in self._results}
        self._partly_sent |= any(piece.location not in finished for piece in self._pieces)
        self._hand_over(
            Delivery(self._pieces, self._results, patience_s), self._write if self._samples else None
        )
        self._pieces, self._samples, self._results, self._columns = [], [], [], 0
        self._last_sent = time.monotonic()

    def _write(self, place: Place) -> None:
        path, start = place
        try:
            with Path(path).open("r+b") as memory:
                for samples, length in self._samples:
                    memory.seek(4 * start)
                    memory.write(np.ascontiguousarray(samples).data)
                    start += length
        except OSError as error:
            raise BirdgpuError(f"a decoder cannot write to shared memory: {error.strerror}") from error

    def _is_due(self) -> bool:
        return time.monotonic() - self._last_sent > _HEARTBEAT_S


def host_images(piece: Piece, imaging: Imaging) -> dict[str, Image]:
    return checked_by_view(images_of(piece, imaging.settings, imaging.views))


def checked_by_view(images: Mapping[str, NDArray[np.float32]]) -> dict[str, Image]:
    return {view: check_images([image], on_host=True)[0] for view, image in images.items()}
