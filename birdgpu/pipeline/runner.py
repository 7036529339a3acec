"""The runner: skip what is stored, decode in isolated processes, batch, extract and store.

A cluster's workers each run the same loop on the recordings that they are given, and write their own parts.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

from birdgpu.core.resources import Progress, Resources, no_progress
from birdgpu.formats.memory import needs_decoder
from birdgpu.pipeline.audio_file import AudioFile, identify
from birdgpu.pipeline.batches import Collected
from birdgpu.pipeline.decoders import DecoderPool, Decoding
from birdgpu.pipeline.extractor import BatchExtractor, Extractor, Result
from birdgpu.pipeline.store import PartWriter, ResultStore
from birdgpu.pipeline.stored_images import StoredImages
from birdgpu.pipeline.workers import Cluster, Processes, SharedInput, completed, connect, run_shared

TASK_S = 30.0  # how long a cluster's task should take, and so the most that a dead worker costs
IDLE_S = 600.0  # a worker frees a job's memory after this long, should its client have died

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Tally:
    """Counts recordings as they finish, over one extraction or several."""

    def __init__(self, activity: str, total: int, to_do: int, progress: Progress) -> None:
        self.started = time.monotonic()
        self._activity, self._total, self._done, self._progress = activity, total, total - to_do, progress
        if 0 < to_do < total:
            logger.info("%s of %s recordings are done already", f"{self._done:,}", f"{total:,}")

    def count(self, finished: int) -> None:
        self._done += finished
        self._progress(self._activity, self._done, self._total)


class Runner:
    """Owns a run's processes and its cluster, which start when they are first needed. A context manager."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self._stack = ExitStack()
        self._decoders = DecoderPool(resources)
        self._stack.callback(self._decoders.close)
        self._started: WeakSet[Extractor] = WeakSet()
        self._engines = {""}

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.close()

    def warm_up(self, audio: Iterable[object] | None = None) -> None:
        """Start a decoder now, if `audio` may need one, so that it is ready once the caller has its bank."""
        if not self.is_remote and (audio is None or needs_decoder(audio)):
            self._decoders.give_back(self._decoders.take())

    def stop_decoders(self) -> None:
        """Free the memory of idle decoders. More start if they are needed."""
        self._decoders.close()

    def run(
        self,
        extractor: Extractor,
        files: Sequence[AudioFile],
        store: ResultStore,
        known: Iterable[AudioFile] = (),
        images: StoredImages | None = None,
    ) -> list[AudioFile]:
        """Put each file's result in the store unless it is there, and return the files as they were found.

        `known` are files as some other record remembers them, which may save hashing. `images` save
        decoding, except on a cluster.
        """
        progress = self.resources.progress
        files = identify(files, [*store.files(), *known], progress, hash_new=False)
        stored = [store.find(extractor.key_for(file), file) for file in files]
        to_do = {file.location: file for file, done in zip(files, stored, strict=True) if done is None}
        total = len(to_do) + sum(done is not None for done in stored)
        tally = Tally(extractor.activity, total, len(to_do), progress)
        extracted = self.extract(extractor, list(to_do.values()), store, tally, images)
        return [done or extracted[file.location] for file, done in zip(files, stored, strict=True)]

    def extract(
        self,
        extractor: Extractor,
        files: Sequence[AudioFile],
        store: ResultStore,
        tally: Tally,
        images: StoredImages | None = None,
    ) -> dict[str, AudioFile]:
        """Put the result of every file in the store, and return the files as they were found, by location."""
        extracted: dict[str, AudioFile] = {}
        if not files:
            return extracted
        if self.is_remote:
            steps = self._on_cluster(extractor, files, store)
        else:
            steps = self.stored_results(extractor, files, store, tally.started, images)
        with closing(steps):
            for finished in steps:
                store.check()
                extracted |= {file.location: file for file in finished}
                tally.count(len(finished))
        return extracted

    def results(self, extractor: Extractor, files: Sequence[AudioFile]) -> Generator[Result, None, None]:
        """Yield each file's result, in any order, without a cluster. Close the generator if it is left."""
        tally = Tally(extractor.activity, len(files), len(files), self.resources.progress)
        with closing(self._batches_of_results(extractor, files)) as batches:
            for results in batches:
                yield from results
                tally.count(len(results))

    def map(
        self, function: Callable[[T], Any], tasks: Iterable[T], store: ResultStore
    ) -> Generator[tuple[int, Any], None, None]:
        """Yield the number and result of each task, in any order. Tasks are drawn only as workers come free.

        They run on the `scheduler`'s workers, to which they travel through the store's folder, or else on
        this machine's cores. Close the generator if it is left early.
        """
        inputs: dict[int, SharedInput] = {}

        def shared() -> Iterator[SharedInput]:
            for number, task in enumerate(tasks):
                inputs[number] = SharedInput.write((function, task), store.folder)
                yield inputs[number]

        if self.resources.scheduler is not None:
            steps = self._cluster.completed(run_shared, shared())
        elif self.resources.cores > 1:
            steps = completed(self._processes, function, tasks)
        else:
            steps = ((number, function(task)) for number, task in enumerate(tasks))
        with closing(steps):
            for number, result in filter(None, steps):
                if number in inputs:
                    inputs.pop(number).path.unlink(missing_ok=True)
                yield number, result

    def start(self, extractor: Extractor) -> None:
        if extractor not in self._started:
            extractor.start(self.resources)
            self._started.add(extractor)
            self._announce(extractor.description)

    def stored_results(
        self,
        extractor: Extractor,
        files: Sequence[AudioFile],
        store: ResultStore,
        started: float,
        images: StoredImages | None = None,
    ) -> Generator[list[AudioFile], None, None]:
        """Extract on this machine into the store, yielding the files that each batch finishes."""
        with (
            PartWriter(store, extractor, started) as writer,
            closing(self._batches_of_results(extractor, files, images)) as batches,
        ):
            for results in batches:
                writer.add(results)
                yield [result.file for result in results]

    def _batches_of_results(
        self, extractor: Extractor, files: Sequence[AudioFile], images: StoredImages | None = None
    ) -> Generator[list[Result], None, None]:
        if not files:
            return
        if not all(file.waveform for file in files):
            self._decoders.give_back(self._decoders.take())  # which starts up while the extractor does
        self.start(extractor)
        yield []
        stored: Iterable[Collected] = ()
        if images is not None and isinstance(extractor, BatchExtractor):
            stored, files = images.split(files, extractor.imaging)
        with Decoding(extractor, files, self._decoders) as decoding:
            if not isinstance(extractor, BatchExtractor):
                yield from (collected.finished for collected in decoding)
                return
            reducer = extractor.reducer()

            def finish(wait: Callable[[], None] | None, finished: list[Result]) -> list[Result]:
                if wait is not None:
                    wait()
                outcomes = [(result.file, result.arrays | reducer.finish(result.file)) for result in finished]
                return [Result(file, {} if file.error else arrays) for file, arrays in outcomes]

            queued: Callable[[], list[Result]] = list
            for collected in chain(stored, decoding):
                wait = reducer.submit(collected.batch(extractor.imaging)) if collected.decoded else None
                earlier, queued = queued(), partial(finish, wait, collected.finished)
                del collected  # its images, before the next batch has filled
                if wait is None or extractor.imaging.device is None:  # nothing works on it meanwhile
                    earlier, queued, wait = earlier + queued(), list, None
                yield earlier
            yield queued()

    def _on_cluster(
        self, extractor: Extractor, files: Sequence[AudioFile], store: ResultStore
    ) -> Generator[list[AudioFile], None, None]:
        """Each task is sized from the pace so far."""
        cluster, waiting, size = self._cluster, deque(files), 1
        resources = replace(self.resources, devices=None, scheduler=None, progress=no_progress, threads=None)
        if cluster.cores is not None:
            resources = replace(resources, threads=cluster.cores, device=0)
        job = _Job(SharedInput.write(extractor, store.folder), store.folder, resources)

        def tasks() -> Iterator[list[AudioFile]]:
            while waiting:
                count = min(size, len(waiting) // max(cluster.slots(), 1) + 1, len(waiting))
                yield [waiting.popleft() for _ in range(count)]

        try:
            with closing(cluster.completed(job.run, tasks())) as steps:
                for step in steps:
                    finished = []
                    if step is not None:
                        seconds, description, finished = step[1]
                        size = max(round(len(finished) * min(TASK_S / max(seconds, 1e-3), 4)), 1)
                        self._announce(description)
                    yield finished
        finally:
            if cluster.client.status == "running":
                with suppress(OSError):
                    cluster.client.run(job.release, on_error="ignore")
            job.extractor.path.unlink(missing_ok=True)

    @property
    def is_remote(self) -> bool:
        return self.resources.scheduler is not None or self.resources.devices is not None

    @cached_property
    def _cluster(self) -> Cluster:
        return self._stack.enter_context(connect(self.resources))

    @cached_property
    def _processes(self) -> Processes:
        return self._stack.enter_context(closing(Processes(self.resources.cores)))

    def _announce(self, engine: str) -> None:
        if engine not in self._engines:
            self._engines.add(engine)
            logger.info("engine: %s", engine)


@dataclass
class _WorkerState:
    """A job as it is set up on one worker."""

    runner: Runner
    extractor: Extractor
    running: int = 0
    timer: threading.Timer | None = None
    wanted: bool = True


_states: dict[Path, _WorkerState] = {}
_states_lock = threading.Lock()


@dataclass(frozen=True)
class _Job:
    """One extraction, as a cluster's workers know it."""

    extractor: SharedInput
    folder: Path
    resources: Resources

    def run(self, files: list[AudioFile]) -> tuple[float, str, list[AudioFile]]:
        from distributed import get_worker

        with _states_lock:
            if (state := _states.get(self.extractor.path)) is None:
                threads = self.resources.threads or get_worker().state.nthreads
                state = _WorkerState(Runner(replace(self.resources, threads=threads)), self.extractor.load())
                state.runner.start(state.extractor)
                _states[self.extractor.path] = state
            state.running += 1
            if state.timer is not None:
                state.timer.cancel()
        started = time.monotonic()
        try:
            # A task is short, and is redone whole if its worker dies, so it saves as rarely as a long run.
            steps = state.runner.stored_results(
                state.extractor, files, ResultStore(self.folder), started - 3600
            )
            finished = [file for step in steps for file in step]
            return time.monotonic() - started, state.extractor.description, finished
        finally:
            with _states_lock:
                state.running -= 1
                if not state.running:
                    state.timer = threading.Timer(IDLE_S if state.wanted else 0, self._free)
                    state.timer.daemon = True
                    state.timer.start()

    def release(self) -> None:
        # On a thread, since Dask calls this in the worker's event loop, which must not wait for the lock.
        threading.Thread(target=self._free, daemon=True).start()

    def _free(self) -> None:
        with _states_lock:
            if state := _states.get(self.extractor.path):
                state.wanted = False
                if not state.running:
                    if state.timer is not None:
                        state.timer.cancel()
                    _states.pop(self.extractor.path).runner.stop_decoders()
