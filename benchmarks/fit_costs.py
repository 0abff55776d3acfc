"""Fits the constants of the GPU families' cost models to measured times.

    python benchmarks/fit_costs.py measure --kernel thin --kernel gathered -o times.jsonl
    python benchmarks/fit_costs.py fit times.jsonl

`measure` times each family's best few plans on the GPU. `fit` needs SciPy but no GPU, and prints constants to
put in the family's `Costs`, with the error and the regret before and after. Regret is the time of the plan
with the lowest estimate over that of the fastest one measured.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
from layer_results import COLUMNS

from gradw.engine.bench.layer_list import read_layer_list
from gradw.engine.bench.workload import Workload
from gradw.engine.errors import MismatchError
from gradw.kernels import selector
from gradw.kernels.ampere import gathered_costs, mma, thin, thin_costs
from gradw.kernels.gpu import depthwise, direct, streaming
from gradw.kernels.hopper import windowed, windowed_costs
from gradw.kernels.plan import Plan
from gradw.kernels.problem import Problem
from gradw.kernels.runtime import discovery, host
from gradw.kernels.runtime.device import Device
from gradw.kernels.runtime.precompile import precompile
from gradw.kernels.traits import Traits

COSTS: dict[str, Any] = {
    "thin": thin_costs.COSTS,
    "gathered": gathered_costs.COSTS,
    "depthwise": depthwise.COSTS,
    "direct": direct.COSTS,
    "mma": mma.COSTS,
    "windowed": windowed_costs.COSTS,
}
LAYERS = {
    layer.name: layer
    for path in Path(__file__).parent.glob("*_layers.json")
    for layer in read_layer_list(path)
}
HOPELESS = 2
"""A family is not measured where its estimate is this many times the lowest."""
INERTIA = 0.3
"""Keeps a constant near its old value where the times say little about it."""


class Timed(NamedTuple):
    cell: tuple[str, str]
    cost_model: Callable[[Any], float]
    seconds: float


def offer_more(count: int) -> None:
    for module in (thin, streaming, direct, mma, windowed):
        module.PLANS_OFFERED = count


def candidates(problem: Problem, traits: Traits, kernels: tuple[str, ...], count: int) -> list[Plan]:
    """With the plan that would be chosen, of whichever family, to compare them with."""
    offered, _ = selector.offers(problem, traits)
    best = min((plans[0] for plans in offered.values()), key=selector.preference)
    families = [offered[name] for name in kernels if name in offered]
    found = [
        plan for plans in families if plans[0].seconds < HOPELESS * best.seconds for plan in plans[:count]
    ]
    return found if best in found or not found else [best, *found]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--kernel", "kernels", type=click.Choice(list(COSTS)), multiple=True, required=True)
@click.option("--layers", "globs", metavar="GLOB", multiple=True, default=["*"])
@click.option("--column", "columns", type=click.Choice(list(COLUMNS)), multiple=True, default=list(COLUMNS))
@click.option("--plans", "count", default=6, show_default=True, help="Of each family, on each problem.")
@click.option("-o", "output", type=click.File("a", lazy=False), required=True)
def measure(
    kernels: tuple[str, ...], globs: tuple[str, ...], columns: tuple[str, ...], count: int, output: Any
) -> None:
    host.own()
    offer_more(count)
    device = Device(discovery.choose("gpu").device)
    names = [name for name in LAYERS if any(fnmatchcase(name, glob) for glob in globs)]
    problems = {
        (name, column): LAYERS[name].problem(*COLUMNS[column]) for name, column in product(names, columns)
    }
    plans = {cell: candidates(problem, device.traits, kernels, count) for cell, problem in problems.items()}
    precompile(device, (source for each in plans.values() for plan in each for source in plan.sources("sum")))
    for (name, column), each in plans.items():
        workload = Workload(device, problems[name, column]) if each else None
        for plan in each:
            row = {"name": name, "column": column, "kernel": plan.kernel, "settings": plan.settings}
            try:
                row["us"] = workload.time_gradient(plan, rounds=3)[0] * 1e6
            except MismatchError as error:
                row["failure"] = str(error)
            row |= {"estimate_us": plan.seconds * 1e6, "traits": asdict(device.traits)}
            print(json.dumps(row), file=output, flush=True)


def timed_plans(rows: list[dict[str, Any]]) -> Iterator[Timed]:
    """Those that the family still offers."""
    for row in rows:
        problem = LAYERS[row["name"]].problem(*COLUMNS[row["column"]])
        offered, _ = selector.offers(problem, Traits(**row["traits"]), row["kernel"])
        for plan in offered.get(row["kernel"], ()):
            if plan.settings == row["settings"]:
                yield Timed((row["name"], row["column"]), plan.cost_model, row["us"] / 1e6)


def log_errors(timed: list[Timed], costs: Any) -> np.ndarray:
    return np.log([each.cost_model(costs) / each.seconds for each in timed])


def quality(timed: list[Timed], costs: Any) -> str:
    cells = defaultdict(list)
    for each in timed:
        cells[each.cell].append((each.cost_model(costs), each.seconds))
    regrets = [min(pairs)[1] / min(seconds for _, seconds in pairs) for pairs in cells.values()]
    error = np.sqrt(np.mean(log_errors(timed, costs) ** 2))
    return f"error {error:.1%}, mean regret {np.mean(regrets):.3f}, worst {max(regrets):.2f}"


def fitted(timed: list[Timed], old: Any) -> Any:
    from scipy.optimize import least_squares  # `measure` does without it.

    def scaled(logs: np.ndarray) -> Any:
        return type(old)(*(float(f"{value:.3g}") for value in np.exp(logs) * old))

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([log_errors(timed, type(old)(*np.exp(logs) * old)), INERTIA * logs])

    return scaled(least_squares(residuals, np.zeros(len(old)), loss="soft_l1", f_scale=0.2).x)


@main.command()
@click.argument("times", type=click.File(), nargs=-1, required=True)
def fit(times: tuple[Any, ...]) -> None:
    offer_more(200)
    rows = [row for file in times for row in map(json.loads, file) if "us" in row]
    for kernel, old in COSTS.items():
        if timed := list(timed_plans([row for row in rows if row["kernel"] == kernel])):
            new = fitted(timed, old)
            click.echo(f"{kernel}, {len(timed)} plans\n  before: {quality(timed, old)}")
            click.echo(f"  after:  {quality(timed, new)}\n  {new}")


if __name__ == "__main__":
    main()
