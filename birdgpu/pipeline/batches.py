"""Batches of pieces, of which one fills while the one before is matched.

For a CPU engine the decoders make the images. For a GPU they write their samples into one block of shared
memory, which goes to the device in one copy, and the whole batch's images are made there.
"""

import mmap
import os
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from birdgpu.core.errors import BirdgpuError
from birdgpu.matching.engine import Image
from birdgpu.matching.inputs import check_stack
from birdgpu.pipeline.decoder_process import DecodedPiece, Place, host_images
from birdgpu.pipeline.extractor import Batch, Imaging, Result
from birdgpu.spectrogram.stft import Strip, padded_length
from birdgpu.spectrogram.views import stacked_images

HOST_COLUMNS = 20_000  # about 8 minutes of sound, and 9 MB per view
DEVICE_SAMPLES = 30_000_000  # about 45 recordings of 30 s, which fill any device
_MAX_FINISHED = 256


class _SharedSamples:
    """Memory that decoders write to by name. It is freed with its last user, so a crash leaves nothing."""

    def __init__(self) -> None:
        self._descriptor = os.memfd_create("birdgpu-samples")
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self._samples: NDArray[np.float32] = np.empty(0, np.float32)
        self._pinned_for: str | None = None  # a CUDA device

    def read(self, count: int, device: str) -> NDArray[np.float32]:
        if count > len(self._samples):
            self._release()
            size = 4 << (count - 1).bit_length()
            try:
                os.ftruncate(self._descriptor, max(size, os.fstat(self._descriptor).st_size))
                self._samples = np.frombuffer(mmap.mmap(self._descriptor, size), np.float32)
            except OSError as error:
                raise BirdgpuError(f"no shared memory for a batch: {error.strerror}") from error
            if device.startswith("cuda"):
                self._pin(device)
        return self._samples[:count]

    def close(self) -> None:
        self._release()
        os.close(self._descriptor)

    def _pin(self, device: str) -> None:
        """Let the device fetch the samples itself. If that is refused, the driver copies them."""
        import torch

        runtime = torch.cuda.cudart()
        with torch.cuda.device(device):
            if int(runtime.cudaHostRegister(self._samples.ctypes.data, self._samples.nbytes, 0)) == 0:
                self._pinned_for = device
            else:
                with suppress(RuntimeError):  # the next launch reports the refusal, and so clears it
                    torch.ones(1, device=device)

    def _release(self) -> None:
        if self._pinned_for is not None:
            import torch

            with torch.cuda.device(self._pinned_for):  # whose context holds the registration
                torch.cuda.cudart().cudaHostUnregister(self._samples.ctypes.data)
        self._samples, self._pinned_for = np.empty(0, np.float32), None


@dataclass(eq=False)
class Collected:
    """Pieces for one batch, and the recordings that have no more to come."""

    memory: _SharedSamples | None
    decoded: list[DecodedPiece] = field(default_factory=list)
    finished: list[Result] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # in `memory`
    size: int = 0  # in columns of images, or in samples
    longest: int = 0  # piece, in samples
    count: int = 0  # of pieces, with those that are still being written
    writers: int = 0

    def batch(self, imaging: Imaging) -> Batch:
        """Return the pieces with their images. Call it before the batcher is asked for more."""
        locations, pieces = [d.location for d in self.decoded], [d.piece for d in self.decoded]
        if imaging.device is None or self.memory is None:
            return Batch(locations, pieces, _by_view([d.images for d in self.decoded], imaging))
        shapes = np.array([decoded.shape for decoded in self.decoded])
        strip = Strip(self.memory.read(self.size, imaging.device), np.array(self.starts), shapes)
        try:
            with _priority_stream(imaging.device):
                stacks = stacked_images(strip, pieces, imaging.settings, imaging.views, imaging.device)
                # The check waits for the stream, so the images are complete and the samples are free.
                images = {view: check_stack(*stack) for view, stack in stacks.items()}
        except RuntimeError as error:
            # cuFFT reports a lack of memory as an internal error. The engine takes host images too.
            if not any(sign in str(error).lower() for sign in ("out of memory", "cufft", "alloc_failed")):
                raise
            whole = (
                replace(piece, samples=strip.piece(i, imaging.settings)) for i, piece in enumerate(pieces)
            )
            images = _by_view([host_images(piece, imaging) for piece in whole], imaging)
        return Batch(locations, pieces, images)


def _by_view(images: list[Any], imaging: Imaging) -> dict[str, list[Image]]:
    return {view: [own[view] for own in images] for view in imaging.views}


def _priority_stream(device: str) -> Any:
    """The matching kernel takes nearly all registers, so an ordinary stream would wait for it."""
    import torch

    return torch.cuda.stream(_stream(device)) if device.startswith("cuda") else nullcontext()


@cache
def _stream(device: str) -> Any:
    import torch

    return torch.cuda.Stream(device, priority=-1)


class Batcher:
    """Collects what decoders' threads bring. They wait while the next batch is full."""

    def __init__(self, imaging: Imaging | None) -> None:
        self._imaging = imaging
        self._memories = [_SharedSamples(), _SharedSamples()] if imaging and imaging.device else []
        self._next = Collected(self._memories[0] if self._memories else None)
        self.changed = threading.Condition()
        self.stopped = self._started = False

    @contextmanager
    def adding(self, pieces: list[DecodedPiece]) -> Iterator[Place | None]:
        """Add pieces. If they have no images, yield where in shared memory their samples must be written.

        If the block fails, they are left out of the batch.
        """
        if not pieces or self._imaging is None:
            yield None
            return
        with self.changed:
            self._wait_for_room()
            batch, starts = self._next, []
            for decoded in pieces:
                starts.append(batch.size)
                channels, length = decoded.shape
                batch.longest = max(batch.longest, length)
                batch.size += (
                    channels * padded_length(length, self._imaging.settings)
                    if batch.memory
                    else decoded.piece.columns
                )
            batch.count += len(pieces)
            batch.writers += 1
        try:
            yield None if batch.memory is None else (batch.memory.path, starts[0])
            with self.changed:
                batch.decoded += pieces
                batch.starts += starts
        finally:
            with self.changed:
                batch.writers -= 1
                if batch is not self._next or self.is_worth_taking():
                    self.changed.notify_all()

    def finish(self, results: list[Result]) -> None:
        with self.changed:
            if self._imaging is None and results:
                self._wait_for_room()
                self.changed.notify_all()
            self._next.finished += results

    def is_worth_taking(self) -> bool:
        """A CPU engine starts early, on part of a batch. After that, full ones fill its lanes better."""
        if self._imaging is None:
            return bool(self._next.finished)
        return self._fullness() >= (
            1 / 3 if self._imaging.device in (None, "cpu") and not self._started else 1
        )

    def take(self) -> Collected:
        """Return what has been collected. Hold `changed`."""
        self._memories.reverse()
        self._started |= self._next.count > 0
        collected, self._next = self._next, Collected(self._memories[0] if self._memories else None)
        self.changed.notify_all()
        self.changed.wait_for(lambda: not collected.writers)
        return collected

    def stop(self) -> None:
        """Hold `changed`."""
        self.stopped = True
        self.changed.notify_all()

    def close(self) -> None:
        for memory in self._memories:
            memory.close()

    def _wait_for_room(self) -> None:
        self.changed.wait_for(lambda: self.stopped or self._fullness() < 1)
        if self.stopped:
            raise CancelledError

    def _fullness(self) -> float:
        batch, imaging = self._next, self._imaging
        if imaging is None:
            return len(batch.finished) / _MAX_FINISHED
        if batch.count >= imaging.max_pieces:
            return 1.0
        if imaging.device is None:
            return batch.size / HOST_COLUMNS
        # On the device every piece is padded to the longest.
        limit = HOST_COLUMNS * imaging.settings.column_samples if imaging.device == "cpu" else DEVICE_SAMPLES
        return max(batch.size, batch.count * batch.longest / 2) / limit
