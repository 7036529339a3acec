"""Held-out accuracy of the presets on the real data in BIRDGPU_DATA, with the CPU time that each run took."""

import argparse
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.model_cost import run as run_python
from benchmarks.real_data import data_folder
from birdgpu.cli.learning import print_metrics
from birdgpu.formats.records import Dataset
from birdgpu.learning.crossval import CrossValidation, cross_validate
from birdgpu.learning.recipe import RECIPES, Recipe
from birdgpu.pipeline.dataset import read_dataset
from birdgpu.spectrogram.settings import Settings

TABLES = {
    "nips4b": "nips4b/labels.csv",
    "xeno-canto": "xeno-canto/metadata.csv",
    "british": "british/labels.csv",
}


def read_real(name: str) -> Dataset:
    return read_dataset(data_folder() / TABLES[name])


@contextmanager
def timed(what: str) -> Iterator[None]:
    """Print the wall time, and the CPU time of this process and of the workers that have ended."""
    print(f"\n{what}", flush=True)
    wall, cpu = time.monotonic(), sum(os.times()[:4])
    yield
    print(f"{time.monotonic() - wall:,.0f} s, and {sum(os.times()[:4]) - cpu:,.0f} s of CPU time", flush=True)


def shuffled(dataset: Dataset) -> Dataset:
    """Deal the labels out again. Individuals and folds stay as they were."""
    donors = [dataset[row] for row in np.random.default_rng(0).permutation(len(dataset))]
    labels = ({"species": each.species, "background_species": each.background_species} for each in donors)
    return Dataset(tuple(replace(each, **new) for each, new in zip(dataset, labels, strict=True)))  # type: ignore[arg-type]


def show(result: CrossValidation, *, stages: bool) -> None:
    rows = result.stages if stages else {"held out": result.metrics}
    print_metrics(rows | {"duration alone": result.duration_alone, "chance": result.chance})
    print(f"{result.pairs_matched:,} pairs matched")


def run_default(dataset: Dataset, seeds: int, options: dict[str, Any]) -> None:
    """Without and with BirdNET's embeddings."""
    for label, features in ("", None), (" with embeddings", Path(str(dataset.path)).with_name("birdnet.npz")):
        maps = []
        for seed in range(seeds):
            with timed(f"The default preset{label}, seed {seed}"):
                result = cross_validate(dataset, None, Recipe(seed=seed), features=features, **options)
                show(result, stages=True)
            maps.append([stage.map for stage in result.stages.values()])
        for name, mean in zip(result.stages, np.mean(maps, axis=0), strict=True):
            print(f"mean MAP of {name}{label}: {mean:.3f}")


def run_release(checkout: Path, dataset: Dataset, seeds: int, options: dict[str, Any]) -> None:
    """The default preset of another version, through its command line."""
    maps, work = [], Path(options["work"], "release")
    for seed in range(seeds):
        with timed(f"The release's default preset, seed {seed}"):
            arguments = "--seed", seed, "--work", work, "--threads", options["threads"] or os.cpu_count()
            command = "crossval", dataset.path, "-o", work.with_suffix(".csv"), "--overwrite"
            print(output := run_python(checkout, "-m", "birdgpu", *command, *arguments)[1])
        maps.append(float(re.findall(r"^held out +\S+ +(\S+)", output, re.MULTILINE)[0]))
    print(f"mean MAP of the release: {np.mean(maps):.3f}")


def run(table: str, dataset: Dataset, paper: Recipe, options: dict[str, Any]) -> None:
    plain = replace(paper, smile=False, template_counts=(), bagging_sets=0)
    if table == "paper":
        with timed("The paper preset"):
            show(cross_validate(dataset, None, paper, **options), stages=True)
    elif table.startswith("shuffled"):
        with timed(f"Shuffled labels, the {table.split('-')[1]} preset"):
            recipe = paper if table.endswith("paper") else RECIPES["default"]
            show(cross_validate(shuffled(dataset), None, recipe, **options), stages=False)
    else:
        for factor in 1, 2, 3, 4:
            with timed(f"The paper's first pass on templates, downsampled by {factor}"):
                fresh: dict[str, Any] = options | {"work": None, "settings": Settings(downsample=factor)}
                show(cross_validate(dataset, None, plain, **fresh), stages=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=list(TABLES))
    parser.add_argument(
        "tables",
        nargs="+",
        choices=["default", "paper", "downsampling", "shuffled-default", "shuffled-paper"],
    )
    parser.add_argument("--trees", type=int, default=10, help="for the paper's preset, which has 500")
    parser.add_argument("--inner-folds", type=int, default=3, help="for the paper's preset, which has 10")
    parser.add_argument(
        "--per-species", type=int, default=90, help="calls a set; 262 leaves none for bagging"
    )
    parser.add_argument(
        "--no-grid", action="store_true", help="try only max_features 30, min_samples_split 5"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=1, help="runs of the default preset, from seed 0")
    parser.add_argument("--release", type=Path, help="a checkout whose default preset runs too")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--work", type=Path, help="keep scores and forests here, to share them between runs")
    arguments = parser.parse_args()
    sizes = {name: getattr(arguments, name) for name in ("trees", "per_species", "seed")}
    paper = replace(RECIPES["paper"], folds=arguments.inner_folds, **sizes)
    if arguments.no_grid:
        paper = replace(paper, max_features=(30,), min_samples_split=(5,))
    dataset = read_real(arguments.data)
    with TemporaryDirectory() as folder:
        for table in arguments.tables:
            options = {"threads": arguments.threads, "work": arguments.work or folder}
            if table == "default":
                run_default(dataset, arguments.seeds, options)
                if arguments.release:
                    run_release(arguments.release, dataset, arguments.seeds, options)
            else:
                run(table, dataset, paper, options)


if __name__ == "__main__":
    main()
