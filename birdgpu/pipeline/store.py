"""The result store: finished work, in a folder of files that never change once they are named.

A part file holds the results of some recordings, each under its extractor's key and its content's digest. So
a stopped run resumes, a moved recording keeps its results, and no change of data or settings revives a stale
one. Any number of processes may add parts. Only the holder of the lock removes them.
"""

import glob
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np

from birdgpu.core.columns import add_checksum, read_column, read_columns, write_columns
from birdgpu.core.errors import BirdgpuError
from birdgpu.core.files import StrPath
from birdgpu.core.hdf5 import DAMAGE, create_file, open_file
from birdgpu.core.lock import OutputLock
from birdgpu.pipeline.audio_file import AudioFile
from birdgpu.pipeline.extractor import Arrays, Extractor, Result

PART_BYTES = 32 << 20
SAVE_EVERY_S = (1.0, 60.0)  # a tenth of the time run so far, within these bounds
PART_KIND, PART_VERSION = "part", 1

_RESULT_KIND = "result"
_PART_NAME = re.compile(r"shard-\d{20}-[0-9a-f]{8}\.h5")
_TEMPORARY_NAME = re.compile(r"\..+\.[0-9a-f]{8}\.partial|input-[0-9a-f]+\.(h5|pickle)")
_MARK = "made-by-birdgpu"
_HELD_BYTES = 1 << 20
_COPY_VALUES = 250_000  # a megabyte at a time stays in cache

# In the order of AudioFile's fields: the field, its dataset and its type.
_COLUMNS = (
    ("name", "recordings", str),
    ("location", "identity/location", str),
    ("size", "identity/size", np.int64),
    ("stamp", "identity/stamp", str),
    ("digest", "identity/digest", str),
    ("duration_s", "duration_s", np.float64),
    ("native_rate", "native_rate", np.int32),
    ("truncated", "truncation", str),
    ("error", "errors", str),
)

logger = logging.getLogger(__name__)


def write_audio_files(group: h5py.Group, files: Sequence[AudioFile]) -> None:
    for name, dataset, kind in _COLUMNS:
        values = [getattr(file, name) for file in files]
        write_columns(group, {dataset: values if kind is str else np.array(values, kind)})
    write_columns(group, {"truncated": np.array([bool(file.truncated) for file in files], np.bool_)})


def read_audio_files(group: h5py.Group) -> list[AudioFile]:
    """Rows that repeat a recording, as its windows do, share one object."""
    columns = [read_column(group, dataset) for _, dataset, _ in _COLUMNS]
    files: list[AudioFile] = []
    previous = None
    for row in zip(*(c if isinstance(c, tuple) else c.tolist() for c in columns), strict=True):
        files.append(files[-1] if row == previous else AudioFile(*row))
        previous = row
    return files


@dataclass(frozen=True, slots=True)
class _Stored:
    file: AudioFile
    part: Path
    index: int


class ResultStore:
    """Only the places of results are held in memory."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder).resolve()
        self._results: dict[tuple[str, str], _Stored] = {}
        self._files: dict[str, AudioFile] = {}
        self._intact: dict[Path, bool | None] = {}  # for each part seen; None until its checksums are read
        self._lock: OutputLock | None = None

    @classmethod
    def beside(cls, output: StrPath) -> "ResultStore":
        target = Path(output).resolve()
        return cls(target.with_name(f"{target.name}.parts"))

    def parts(self) -> list[Path]:
        """Oldest first."""
        return sorted(path for path in self.folder.glob("*") if _PART_NAME.fullmatch(path.name))

    def files(self) -> list[AudioFile]:
        """Return the latest that any part knows of each location, for `identify`."""
        self._scan()
        return list(self._files.values())

    def find(self, key: str, file: AudioFile) -> AudioFile | None:
        """Return the file with its duration if an intact result is stored for it. Call `files` first."""
        stored = self._results.get((key, file.digest))
        if stored is not None and self._intact[stored.part] is None:
            self._intact[stored.part] = False
            with skipping_damage(stored.part), open_file(stored.part, PART_KIND, PART_VERSION) as part:
                read_columns(part["arrays"])  # now, while the recordings can still be done again
                self._intact[stored.part] = True
        return file.with_sound_of(stored.file) if stored and self._intact[stored.part] else None

    def read(self, key: str | Extractor, files: Sequence[AudioFile], *names: str) -> Iterator[Arrays]:
        """Yield these arrays, or all, of each file that `Runner.run` returned. One with an error has none."""
        self._scan()
        with ExitStack() as stack:
            path, columns = None, {}
            for file in files:
                if file.error:
                    yield {}
                    continue
                stored = self._results[key if isinstance(key, str) else key.key_for(file), file.digest]
                if stored.part != path:
                    stack.close()
                    part = stack.enter_context(open_file(path := stored.part, PART_KIND, PART_VERSION))
                    columns = {
                        name: (_held(part["arrays"][name]), part["firsts"][name][()].tolist())
                        for name in names or part["arrays"]
                    }
                yield {
                    name: array[firsts[stored.index] : firsts[stored.index + 1]].copy()
                    for name, (array, firsts) in columns.items()
                }

    def save(self, extractor: Extractor, results: Sequence[Result]) -> None:
        """Add a part with these results, none of which has an error."""
        path = self.folder / f"shard-{time.time_ns():020d}-{secrets.token_hex(4)}.h5"
        with create_file(path, PART_KIND, PART_VERSION, overwrite=False) as part:
            write_audio_files(part, [result.file for result in results])
            write_columns(part, {"keys": [extractor.key_for(result.file) for result in results]})
            for name, value in extractor.part_header().items():
                (part if isinstance(value, np.ndarray) else part.attrs)[name] = value
            arrays, firsts = part.create_group("arrays"), part.create_group("firsts")
            for name in results[0].arrays:
                blocks = [result.arrays[name] for result in results]
                firsts[name] = ends = np.cumsum([0, *map(len, blocks)])
                if extractor.compress:
                    write_columns(arrays, {name: np.concatenate(blocks)})
                    continue
                dataset = arrays.create_dataset(name, (ends[-1], *blocks[0].shape[1:]), blocks[0].dtype)
                step = max(_COPY_VALUES * len(blocks) // max(dataset.size, 1), 1)
                for first in range(0, len(blocks), step):
                    rows = np.concatenate(blocks[first : first + step])
                    dataset[ends[first] : ends[first] + len(rows)] = rows
                if extractor.checksums:
                    add_checksum(dataset, blocks)

    def get(self, key: str) -> Arrays | None:
        """Return what was `put` under this key."""
        if (path := self.folder / f"result-{key}.h5").exists():
            with skipping_damage(path), open_file(path, _RESULT_KIND, PART_VERSION) as file:
                return read_columns(file)
        return None

    def put(self, key: str, arrays: Arrays) -> None:
        """Keep a result that belongs to no one recording. Values are those that `write_columns` takes."""
        with create_file(
            self.folder / f"result-{key}.h5", _RESULT_KIND, PART_VERSION, overwrite=True
        ) as file:
            write_columns(file, arrays)

    def keep_only(self, extractor: Extractor, files: Sequence[AudioFile]) -> None:
        """Remove the parts that hold nothing of these recordings under this extractor's key."""
        self._scan()
        wanted = (self._results.get((extractor.key_for(file), file.digest)) for file in files)
        self._remove(self._intact.keys() - {stored.part for stored in wanted if stored})

    def clear(self) -> None:
        """Remove all parts, once the output holds their results."""
        self._remove(set(self.parts()))

    @contextmanager
    def writing(self, output: StrPath) -> Iterator["ResultStore"]:
        """Lock `output`, clear away what a killed run left half written, and explain a failed write."""
        try:
            with OutputLock(output) as self._lock:
                target = Path(output).resolve()
                for path in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
                    path.unlink(missing_ok=True)
                self._tidy()
                try:
                    yield self
                finally:
                    self._tidy()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise BirdgpuError(
                f"{output}: cannot be written: {cause} (the same command resumes from the work that is saved)"
            ) from error
        finally:
            self._lock = None

    def check(self) -> None:
        """Raise if another run has taken over the output. Call it before writing that."""
        if self._lock is not None:
            self._lock.check()

    def _scan(self) -> None:
        for path in self.parts():
            if path not in self._intact:
                self._intact[path] = None
                with skipping_damage(path), open_file(path, None, PART_VERSION) as part:
                    # A part without keys is from format 1 of detections or scores, and is of no use here.
                    keys = read_column(part, "keys") if "keys" in part else ()
                    for index, (key, file) in enumerate(zip(keys, read_audio_files(part), strict=False)):
                        self._results[key, file.digest] = _Stored(file, path, index)
                        self._files[file.location] = file

    def _remove(self, parts: set[Path]) -> None:
        # Oldest first, or a kill could leave a part without the newer one that displaces it.
        for path in sorted(parts):
            path.unlink(missing_ok=True)
        self._results, self._files, self._intact = {}, {}, {}

    def _tidy(self) -> None:
        """Remove temporary files, and the folder if that empties it. Other files are left alone."""
        for path in self.folder.glob("*"):
            if _TEMPORARY_NAME.fullmatch(path.name):
                path.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()


def _held(dataset: h5py.Dataset) -> h5py.Dataset | np.ndarray:
    """Read a small dataset whole, which takes as long as a few slices of it."""
    return dataset[()] if dataset.nbytes <= _HELD_BYTES else dataset


@contextmanager
def skipping_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (BirdgpuError, *DAMAGE) as error:
        logger.warning("%s: is damaged, so its work is done again (%s)", path, error)


class PartWriter:
    """Gathers results and saves a part now and then, on a thread, so that writing overlaps the work.

    As a context manager it saves the rest on the way out, after an interrupt or an error too.
    """

    def __init__(self, store: ResultStore, extractor: Extractor, started: float) -> None:
        self._store, self._extractor, self._started = store, extractor, started
        self._results: list[Result] = []
        self._bytes = 0
        self._saved = time.monotonic()
        self._thread = ThreadPoolExecutor(1, "birdgpu-writer")
        self._writing: Future[None] | None = None

    def add(self, results: Sequence[Result]) -> None:
        """Also raises what the last write raised, so that a full disk stops the run early."""
        for result in results:
            if not result.file.error:
                self._results.append(result)
                self._bytes += sum(array.nbytes for array in result.arrays.values())
                if self._bytes >= PART_BYTES:
                    self._start_saving()
        if self._writing is not None and self._writing.done():
            self._writing.result()
        now, (shortest, longest) = time.monotonic(), SAVE_EVERY_S
        if self._results and now - self._saved >= min(max((now - self._started) / 10, shortest), longest):
            self._start_saving()

    def _start_saving(self) -> None:
        if self._writing is not None:
            self._writing.result()
        results, self._results, self._bytes, self._saved = self._results, [], 0, time.monotonic()
        self._writing = self._thread.submit(self._store.save, self._extractor, results) if results else None

    def __enter__(self) -> "PartWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._thread:
            self._start_saving()
            if self._writing is not None:
                self._writing.result()


@contextmanager
def work_folder(output: StrPath | None, kept: StrPath | None = None) -> Iterator[ResultStore]:
    """Yield a locked store in `kept`, or else in OUTPUT.work, or else in a temporary folder.

    OUTPUT.work is removed once the block succeeds, unless it is a folder that birdgpu did not make.
    """
    with ExitStack() as stack:
        if output is None and kept is None:
            kept = Path(stack.enter_context(TemporaryDirectory(prefix="birdgpu-")), "work")
        store = ResultStore(f"{output}.work" if kept is None else kept)
        folder = store.folder
        if folder.exists() and not folder.is_dir():
            raise BirdgpuError(f"{folder}: is a file, where the run's work folder belongs (move it)")
        if kept is not None:
            stack.enter_context(store.writing(folder / "work"))
        if output is not None:
            stack.enter_context(store.writing(output))
        if kept is None and not folder.exists():
            folder.mkdir(parents=True)
            (folder / _MARK).touch()
        ours = kept is None and (folder / _MARK).exists()
        try:
            yield store
        except BaseException:
            if ours and not any(folder.rglob("*.h5")):  # nothing to resume from
                shutil.rmtree(folder)
            raise
        if ours:
            # The mark goes last, so that a run that is killed here still leaves a folder known to be ours.
            for path in sorted(folder.iterdir(), key=lambda path: path.name == _MARK):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            folder.rmdir()
