"""CPU time of `train`, `predict` and bare matching with the default model, beside another checkout.

Needs BIRDGPU_DATA. `predict` runs on about 25 minutes of each set, and matching on a third of that.
The checkouts take turns, and each figure is the lowest of its --repeats, since other work only adds time.
"""

import argparse
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from benchmarks.real_data import data_folder

# Each set's table, and the step between the recordings that are predicted.
SETS = {
    "xeno-canto": ("xeno-canto/metadata.csv", 2),
    "nips4b": ("nips4b/labels.csv", 2),
    "british": ("british/labels.csv", 6),
}
HERE = Path(__file__).parents[1]

# It uses only names that version 0.1.0 has too.
_MATCHING = """
import sys, time, birdgpu
bank, seconds = birdgpu.load_model(sys.argv[1]).bank, 0
settings = bank.settings
for view in set(bank.views):
    own = [j for j, name in enumerate(bank.views) if name == view]
    geometry = settings.view(view) if hasattr(settings, "view") else settings
    matcher = birdgpu.Matcher([bank.pixels[j] for j in own], bank.rows[own], geometry.max_shift, threads=1)
    images = [birdgpu.image_of_file(path, settings, view) for path in sys.argv[2:]]
    start = time.process_time()
    matcher.match(images)
    seconds += time.process_time() - start
print(len(bank), 3600 * seconds / (sum(image.shape[1] for image in images) * geometry.column_s))
"""


def run(checkout: Path, *arguments: object) -> tuple[float, str]:
    """Return the CPU time of a Python process and its children, and what it printed."""
    # Compiled modules are cached, as they are in an installed package.
    cached = {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(Path(gettempdir(), "birdgpu-bytecode")),
    }
    before, environment = sum(os.times()[2:4]), os.environ | cached | {"PYTHONPATH": str(checkout)}
    command = [sys.executable, "-P", *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    return sum(os.times()[2:4]) - before, done.stdout


def sample_of(name: str) -> list[Path]:
    from birdgpu import read_dataset

    table, step = SETS[name]
    return [recording.path for recording in read_dataset(data_folder() / table)][::step]


def matching_cost(checkout: Path, model: Path, name: str) -> tuple[int, float]:
    """Return the number of templates, and the CPU seconds that matching them takes per hour of audio."""
    count, per_hour = run(checkout, "-c", _MATCHING, model, *sample_of(name)[::3])[1].split()
    return int(count), float(per_hour)


def measure(checkout: Path, name: str, model: Path) -> dict[str, float]:
    def command(*arguments: object) -> float:
        return run(checkout, "-m", "birdgpu", *arguments, "--threads", 1, "--overwrite")[0]

    short = sample_of("nips4b")[0]
    shutil.rmtree(model.with_name(model.name + ".work"), ignore_errors=True)
    figures = {"train, s": command("train", data_folder() / SETS[name][0], "-o", model)}
    command("predict", model, short, "-o", model.with_suffix(".csv"))  # to compile what training does not use
    figures["templates"], figures["matching, s per hour"] = matching_cost(checkout, model, name)
    figures["model, MB"] = model.stat().st_size / 1e6
    figures["predict, s"] = command("predict", model, *sample_of(name), "-o", model.with_suffix(".csv"))
    started = time.monotonic()
    figures["predict 5 s, s"] = command("predict", model, short, "-o", model.with_suffix(".csv"))
    figures["predict 5 s, wall s"] = time.monotonic() - started
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, help="a checkout of the other version, with its kernel built")
    parser.add_argument("--sets", nargs="+", choices=list(SETS), default=list(SETS))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the models here")
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        for name in arguments.sets:
            old, new = [], []
            for _ in range(arguments.repeats):
                if arguments.release:
                    old.append(measure(arguments.release, name, folder / f"{name}-release.h5"))
                new.append(measure(HERE, name, folder / f"{name}.h5"))
            print(f"\n{name:22} {'release':>10} {'this':>10} {'ratio':>6}")
            for figure in new[0]:
                other, value = (min((run[figure] for run in runs), default=math.nan) for runs in (old, new))
                print(f"{figure:22} {other:10,.2f} {value:10,.2f} {value / other:6.2f}", flush=True)


if __name__ == "__main__":
    main()
