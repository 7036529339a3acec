"""False hits of models in sounds that they have not heard, and calls in long quiet recordings.

Needs BIRDGPU_DATA. A model that was trained on NIPS4B knows its empty clips, so disregard that figure for it.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from benchmarks.mixed_hour import RATE, Sound, background, by_individual, write_sound
from benchmarks.real_data import data_folder
from birdgpu import Model, detect, load_model, load_window_scores, predict_recordings, train_model
from birdgpu.spectrogram.decoding import open_decoder

CLIP_S, LONG_S = 30, 600
SEEDS = range(1, 7)  # of the backgrounds. The gate's limits were chosen with the first.


def false_hits(model: Model, folder: Path, empty: list[Path]) -> None:
    best = predict_recordings(model, data_folder() / "noise", threads=1).predictions.scores.max(axis=1)
    print(f"  noise clips over 0.5: {(best > 0.5).sum()} of {len(best)}; the highest is {best.max():.2f}")
    whole = predict_recordings(model, empty, threads=1).predictions.scores.max(axis=1)
    print("  the highest score of `predict` in each ten minutes of NIPS4B's empty clips:", whole.round(2))
    paths = [*empty, *sorted((data_folder() / "soundscapes/audio").iterdir())]
    detect(model, paths, folder, threshold=1, overwrite=True, threads=1)
    hits = [load_window_scores(folder, n).max(axis=1) > 0.5 for n in range(len(paths))]
    for name, windows in (
        ("NIPS4B's empty clips", np.concatenate(hits[: len(empty)])),
        ("Brazilian soundscapes", np.concatenate(hits[len(empty) :])),
    ):
        print(f"  5 s windows over 0.5 in {name}: {windows.sum()} of {len(windows)}", flush=True)


def long_recordings(empty: Path, work: Path | None) -> None:
    """Put the first 30 s of each held-out recording that scores over 0.5 into background at -20 dB."""
    held_out, training = by_individual(data_folder(), 3)
    model, patchwork = train_model(training, threads=1, work=work).model, soundfile.read(empty)[0]
    hiss = np.random.default_rng(0).standard_normal(len(patchwork))

    def predict(sound: Sound) -> NDArray[np.float32]:
        return np.asarray(predict_recordings(model, [(sound, RATE)], threads=1).predictions.scores[0])

    print(
        "\nIts species alone. That and the best other: in 10 min of white noise, and of NIPS4B's empty clips"
    )
    results = []
    for recording in held_out:
        with open_decoder(recording.path) as decoder:
            sound = np.concatenate(list(decoder.blocks())).mean(axis=1)
            clip = soxr.resample(sound, decoder.rate, RATE)[: CLIP_S * RATE]
        if (alone := predict(clip)[own := model.species.index(recording.species[0])]) <= 0.5:
            continue
        pairs = []
        for quiet in hiss, patchwork:
            long = (quiet * (0.1 * clip.std() / quiet.std())).astype(np.float32)
            long[LONG_S // 2 * RATE :][: len(clip)] += clip
            pairs.append(((scores := predict(long))[own], np.delete(scores, own).max()))
        print(f"{recording.path.name:14} {alone:4.2f}", *(f"{a:7.2f} {b:4.2f}" for a, b in pairs), flush=True)
        results.append(pairs)
    right, other = np.transpose(results)
    print(f"{len(results)} of {len(held_out)} score over 0.5 alone. In the two backgrounds:")
    print("  first:", (right > other).sum(axis=1), "over 0.5:", (right > 0.5).sum(axis=1))
    print("  median:", np.median(right, axis=1).round(2), "highest other:", other.max(axis=1).round(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="*", help="as kept by benchmarks.model_cost")
    parser.add_argument("--long", action="store_true", help="also train a model, and try long recordings")
    parser.add_argument("--work", type=Path, help="keep that model's scores here, to share them between runs")
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        empty = [
            write_sound(Path(name, f"empty-{n}.wav"), background(data_folder(), LONG_S, n)) for n in SEEDS
        ]
        for path in arguments.models:
            print(path.name)
            false_hits(load_model(path), Path(name, "hits"), empty)
        if arguments.long:
            long_recordings(empty[0], arguments.work)


if __name__ == "__main__":
    main()
