"""The images of short recordings, which one pass stores so that a later one need not decode them again."""

from collections.abc import Iterator, Sequence

import numpy as np

from birdgpu.pipeline.audio_file import AudioFile
from birdgpu.pipeline.batches import HOST_COLUMNS, Collected
from birdgpu.pipeline.decoder_process import DecodedPiece, checked_by_view
from birdgpu.pipeline.extractor import Imaging, Result
from birdgpu.pipeline.store import ResultStore
from birdgpu.spectrogram.pieces import Piece

MAX_STORED_BYTES = 1 << 30  # which a dataset's recordings share evenly


class StoredImages:
    """The results under `key` hold each of the `views`, flattened, and the piece's `image_columns`, or 0."""

    def __init__(self, store: ResultStore, key: str, views: Sequence[str]) -> None:
        self._store, self._key, self._views = store, key, set(views)

    def split(
        self, files: Sequence[AudioFile], imaging: Imaging
    ) -> tuple[Iterator[Collected], list[AudioFile]]:
        """Return batches of the files whose images are stored, and the files that must be decoded."""
        if not self._views.issuperset(imaging.views):
            return iter(()), list(files)
        found = [file for file in (self._store.find(self._key, file) for file in files) if file]
        stored = zip(found, self._store.read(self._key, found, "image_columns"), strict=True)
        held = {file.location: file for file, arrays in stored if arrays["image_columns"][0]}
        return self._batches([*held.values()], imaging), [f for f in files if f.location not in held]

    def _batches(self, files: list[AudioFile], imaging: Imaging) -> Iterator[Collected]:
        rows, batch = {view: imaging.settings.view(view).rows for view in imaging.views}, Collected(None)
        for file, arrays in zip(
            files, self._store.read(self._key, files, "image_columns", *rows), strict=True
        ):
            columns = int(arrays["image_columns"][0])
            piece = Piece(np.empty((1, 0), np.float32), 0, columns, columns, file.native_rate)
            images = checked_by_view({view: arrays[view].reshape(rows[view], -1) for view in rows})
            batch.decoded.append(DecodedPiece(file.location, piece, piece.samples.shape, images))
            batch.finished.append(Result(file))
            batch.size += columns
            if batch.size >= HOST_COLUMNS or len(batch.decoded) >= imaging.max_pieces or file is files[-1]:
                yield batch
                batch = Collected(None)
