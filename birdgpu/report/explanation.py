"""Why a model gave a recording its scores: the templates that moved each one, and where they matched."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from birdgpu.core.box import Box
from birdgpu.core.files import StrPath
from birdgpu.learning.features import EMBEDDINGS, SMILE
from birdgpu.learning.model import Model
from birdgpu.learning.prediction import Rows, read_rows, sets_for
from birdgpu.pipeline.audio_file import AudioFile, audio_files
from birdgpu.pipeline.runner import Runner
from birdgpu.pipeline.store import work_folder
from birdgpu.report.media import Match, Media

_OWN_SHOWN, _OTHERS_SHOWN = 8, 4
_SUPPORT_BINS = 240
_SET_NAMES = {SMILE: "openSMILE's statistics, together", EMBEDDINGS: "The embeddings, together"}


@dataclass(frozen=True, eq=False)
class WindowDetail:
    """The best match of each of the model's templates in one window, which may be a whole recording."""

    span_s: tuple[float, float]
    scores: NDArray[np.float32]
    starts_s: NDArray[np.float32]  # NaN where the template fits nowhere
    lows_hz: NDArray[np.float32]
    features: NDArray[np.float32]  # one row


@dataclass(frozen=True, eq=False)
class PredictionDetail:
    file: AudioFile
    predictions: NDArray[np.float32]  # one per species
    windows: list[WindowDetail]  # the one that gave each prediction


def predict_in_detail(
    model: Model, paths: Sequence[Path], features: StrPath | None, runner: Runner
) -> tuple[list[PredictionDetail], dict[str, str]]:
    """Match the recordings as `predict` does, keeping positions. Also return why any cannot be read."""
    sets, details = sets_for(model, features, paths), []
    with work_folder(None) as store:
        files, recordings = read_rows(model, audio_files(paths), sets, runner, store, positions=True)
        for file, rows in zip(files, recordings, strict=True):
            if rows is not None:
                predictions = model.predict(rows.scores, rows.features, duration_s=rows.duration_s)
                best = predictions.argmax(axis=0).tolist()
                windows = {number: _window(rows, number) for number in set(best)}
                details.append(PredictionDetail(file, predictions.max(axis=0), [windows[n] for n in best]))
    return details, {file.name: file.error for file in files if file.error}


def _window(rows: Rows, number: int) -> WindowDetail:
    start_s = float(rows.arrays["window_start_s"][number]) if number else 0.0
    matches = (rows.arrays[name][number].copy() for name in ("scores", "start_s", "low_hz"))
    scores, starts_s, lows_hz = matches
    span_s = start_s, start_s + float(rows.duration_s[number])
    return WindowDetail(span_s, scores, starts_s, lows_hz, rows.features[number, None])


def explain(
    model: Model, detail: PredictionDetail, species: int, score: float, media: Media
) -> dict[str, Any]:
    """Describe one prediction, whose final `score` is 0 if a species list ruled it out.

    First come the species' own templates that raised it most, and then those of other species that moved it
    most, either way.
    """
    bank, name, window = model.bank, model.species[species], detail.windows[species]
    pulls = model.contributions(window.scores, name, window.features)
    own, placed = np.array([name in names for names in bank.species]), np.isfinite(window.starts_s)

    def matches(among: NDArray[np.bool_], count: int | None) -> Iterator[Match]:
        for index in np.flatnonzero(among)[np.argsort(-abs(pulls[among]), kind="stable")[:count]].tolist():
            view, (rows, columns) = bank.settings.view(bank.views[index]), bank.pixels[index].shape
            start, low = float(window.starts_s[index]), float(window.lows_hz[index])
            box = Box(start, start + columns * view.column_s, low, view.hz_at(round(view.row_at(low)) + rows))
            yield Match(index, box, float(window.scores[index]), float(pulls[index]))

    in_favour = list(matches(own & placed & (pulls > 0), None))
    first, others = in_favour[:_OWN_SHOWN], list(matches(~own & placed & (pulls != 0), _OTHERS_SHOWN))
    span = Box(0.0, detail.file.duration_s, bank.settings.hz_at(0), bank.settings.hz_at(bank.settings.rows))
    scene = media.scene(detail.file, span, first + others, whole=True)
    scene["matches"], scene["others"] = scene["matches"][: len(first)], scene["matches"][len(first) :]
    return scene | {
        "species": name,
        "prediction": score,
        "support": _support(in_favour, scene["box"][1]),
        "raised": float(pulls[own & (pulls > 0)].sum()),
        "steps": _steps(model, detail, species, score, pulls, own),
    }


def _steps(
    model: Model,
    detail: PredictionDetail,
    species: int,
    score: float,
    pulls: NDArray[np.float64],
    own: NDArray[np.bool_],
) -> list[tuple[str, float]]:
    """Return the terms that add up to the score. Those that change nothing are left out."""
    window, checked = detail.windows[species], float(detail.predictions[species])
    row, (start_s, end_s) = (window.scores[None], window.features), window.span_s
    combined = float(model.combiner.apply(model.predict_members(*row))[0, species])
    curved = float(model.predict(*row)[0, species])
    shares = model.feature_shares(window.scores, model.species[species], window.features)
    is_part = end_s - start_s < 0.99 * detail.file.duration_s
    baseline = "The baseline" + f" of its best window, {start_s:,.1f} to {end_s:,.1f} s" * is_part
    groups = {
        "of its own templates raised it": own & (pulls > 0),
        "of its own templates lowered it": own & (pulls < 0),
        "templates of other species, together": ~own & (pulls != 0),
    }
    steps = [
        (baseline, combined - pulls.sum() - sum(shares.values())),
        *((_SET_NAMES[name], share) for name, share in shares.items()),
        *((f"{among.sum():,} {text}", pulls[among].sum()) for text, among in groups.items()),
        ("The curve that makes the sum a score from 0 to 1", curved - combined),
        ("The gate: the evidence is too weak for a high score", checked - curved),
        ("The species list, which rules it out here", 0.0 if score else -checked),
        ("Rounding, on another engine", score - checked if score else 0.0),
    ]
    return [(text, float(value)) for text, value in steps if abs(value) > 1e-6]


def _support(matches: Sequence[Match], end_s: float) -> list[int]:
    """Spread each contribution over the time of its match. Return the sums, from 0 to 100."""
    rows = [(match.box.start_s, match.box.end_s, match.contribution) for match in matches]
    starts_s, ends_s, pulls = np.array(rows, np.float64).reshape(-1, 3).T
    edges = np.linspace(0, end_s, _SUPPORT_BINS + 1)
    sums = np.diff(((edges[:, None] - starts_s) / (ends_s - starts_s)).clip(0, 1) @ pulls)
    return np.rint(100 * sums / (sums.max() or 1)).astype(int).tolist()
