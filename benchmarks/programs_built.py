"""Counts the programs that one layer needs as its sequence length or batch size varies. Builds none.

python benchmarks/programs_built.py --device gpu
"""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import click
from layer_results import COLUMNS

from gradw.engine.bench.layer_list import ListedLayer
from gradw.kernels import selector
from gradw.kernels.problem import Problem
from gradw.kernels.runtime import discovery
from gradw.kernels.runtime.properties import traits_of
from gradw.kernels.traits import Traits

MOST_PROGRAMS = 8
LENGTHS = range(200, 200 + 32 * 13, 13)
"""Of every alignment."""
BATCH_SIZES = range(1, 65)


def conv(name: str, activations: tuple[int, ...], weights: tuple[int, ...], stride: int = 1) -> ListedLayer:
    axes, padding = len(weights) - 2, tuple(taps // 2 for taps in weights[2:])
    groups = activations[1] // weights[1]
    return ListedLayer(name, "", activations, weights, (stride,) * axes, padding, (1,) * axes, groups)


def series() -> Iterator[tuple[str, list[ListedLayer]]]:
    yield "fc, lengths", [conv("", (8 * length, 768), (768, 768)) for length in LENGTHS]
    yield "LoRA, lengths", [conv("", (8 * length, 2048), (16, 2048)) for length in LENGTHS]
    for name, weights in (
        ("conv1d", (256, 256, 3)),
        ("depthwise conv1d", (256, 1, 31)),
        ("scale", (256, 1, 1)),
    ):
        yield f"{name}, lengths", [conv("", (8, 256, length), weights) for length in LENGTHS]
    yield "audio stem, lengths", [conv("", (8, 1, 80 * length), (512, 1, 10), 5) for length in LENGTHS]
    for name, sample, weights, stride in (
        ("fc", (2048,), (1000, 2048), 1),
        ("3x3", (128, 28, 28), (128, 128, 3, 3), 1),
        ("1x1", (64, 56, 56), (256, 64, 1, 1), 1),
        ("stem", (3, 224, 224), (64, 3, 7, 7), 2),
        ("depthwise", (144, 56, 56), (144, 1, 3, 3), 1),
        ("grouped", (256, 28, 28), (256, 8, 3, 3), 1),
    ):
        yield f"{name}, batches", [conv("", (size, *sample), weights, stride) for size in BATCH_SIZES]


def programs(problems: list[Problem], traits: Traits) -> Counter[str]:
    """By file, for a step with a bias."""
    plans = [selector.rank(replace(problem, bias="dy"), traits).preferred[0][0] for problem in problems]
    return Counter(source.file for source in {source for plan in plans for source in plan.sources("sgd")})


def report(traits: Traits, columns: tuple[str, ...]) -> int:
    most = 0
    for name, layers in series():
        for column in columns:
            counts = programs([layer.problem(*COLUMNS[column]) for layer in layers], traits)
            files = ", ".join(f"{count} {file}" for file, count in counts.items())
            click.echo(f"{name:<26} {column:<14} {counts.total():>3}  {files}")
            most = max(most, counts.total())
    return most


@click.command(help=__doc__)
@click.option("--device", "kind", type=click.Choice(["gpu", "cpu"]), required=True)
@click.option(
    "--column", "columns", multiple=True, default=["float32-first", "float16-first", "float16-last"]
)
def main(kind: str, columns: tuple[str, ...]) -> None:
    device = discovery.choose(kind).device
    if device is None:
        raise click.ClickException(f"no {kind} works")
    most = report(traits_of(device), columns)
    click.echo(f"at most {most}; the target is {MOST_PROGRAMS}")
    sys.exit(most > MOST_PROGRAMS)


if __name__ == "__main__":
    main()
