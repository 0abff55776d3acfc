"""Draws the results of `layers_vs_pytorch.py` on an H100 or H200 as a chart, and prints Markdown tables.

python benchmarks/layers_report.py results.jsonl --chart docs/layers.png
"""

from pathlib import Path
from statistics import geometric_mean

import click
from layer_results import COLUMNS, Row, mean_ratio, ratio, read_rows, times_of
from matplotlib import pyplot, ticker
from matplotlib.axes import Axes

FORMS = ("float32", "bf16x3", "tf32", "16-bit channels-first", "16-bit channels-last")
MEAN_TARGETS = {
    "benchmark_layers": dict(zip(FORMS, (2.3, 3.5, 1.9, 1.75, 1.2), strict=True)),
    "modern_layers": dict(zip(FORMS, (1.8, 2.8, 1.3, 1.2, 1.08), strict=True)),
}
"""For the geometric mean of PyTorch's time over gradw's, for the weight gradient alone."""
WORST_TARGETS = dict(zip(FORMS, (0.6, 0.85, 0.85, 0.85, 0.85), strict=True))

BYTES_PER_SECOND = {"H100": 3.35e12, "H200": 4.8e12}
HALF_FLOPS = 989e12
"""NVIDIA's figures for the SXM cards, without sparsity."""
HALF_PRODUCTS = {"float32": 6, "bf16x3": 3, "tf32": 2}
"""The 16-bit products that take as long as one product of float32 values."""
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
CAPTION = f"""
Each cell is PyTorch's time over gradw's for the weight gradient, and then for the whole step if that was
timed, in italics where gradw is slower. In brackets is the weight gradient's share of the chip's limit: the
longer of moving the tensors once at the memory's rated speed, and of the arithmetic at
{HALF_FLOPS / 1e12:.0f} TFLOP/s, counting six 16-bit products for float32, three for bf16x3 and two for TF32.
"""

Columns = dict[str, list[Row]]


def form_of(column: str) -> str:
    dtype, channels_last, math = COLUMNS[column]
    return math if dtype == "float32" else f"16-bit channels-{'last' if channels_last else 'first'}"


def mean_target(rows: list[Row]) -> float | None:
    return MEAN_TARGETS.get(rows[0]["list"], {}).get(form_of(rows[0]["column"]))


def worst(rows: list[Row]) -> float:
    return min(ratio(row, "grad_us") for row in rows)


def shortfalls(rows: list[Row]) -> list[str]:
    label = f"{rows[0]['list']}, {rows[0]['column']}"
    figures = {
        "mean": (mean_ratio(rows, "grad_us"), mean_target(rows)),
        "worst layer": (worst(rows), WORST_TARGETS[form_of(rows[0]["column"])]),
    }
    return [
        f"{label}: the {name} is {value:.2f}, below its target of {target}"
        for name, (value, target) in figures.items()
        if target and value < target
    ]


def share_of_limit(row: Row) -> float:
    """The time that arithmetic or memory alone would take, over that of gradw's weight gradient."""
    rate = HALF_FLOPS / HALF_PRODUCTS.get(form_of(row["column"]), 1)
    bandwidth = BYTES_PER_SECOND["H200" if "H200" in row["device"] else "H100"]
    return float(max(row["flops"] / rate, row["bytes"] / bandwidth) * 1e6 / row["gradw"]["grad_us"])


def title(column: str) -> str:
    return column.replace("-", ", channels-")


def table(columns: Columns) -> str:
    def line(label: str, cells: list[str]) -> str:
        return f"| {' | '.join([label, *cells])} |"

    def cell(rows: list[Row]) -> str:
        ratios = [mean_ratio(rows, time) for time in times_of(rows)]
        shown = " / ".join(f"*{value:.2f}*" if value < 1 else f"{value:.2f}" for value in ratios)
        return f"{shown} ({geometric_mean(map(share_of_limit, rows)):.0%})"

    def mean_time(side: str, rows: list[Row]) -> str:
        return " / ".join(f"{geometric_mean(row[side][time] for row in rows):.0f}" for time in times_of(rows))

    layers = zip(*columns.values(), strict=True)
    return "\n".join(
        [
            line("Layer", [title(column) for column in columns]),
            line("---", ["---:"] * len(columns)),
            *(line(f"`{rows[0]['name']}`", [cell([row]) for row in rows]) for rows in layers),
            line("**Geometric mean**", [cell(rows) for rows in columns.values()]),
            line("Worst layer", [f"{worst(rows):.2f}" for rows in columns.values()]),
            line("gradw, mean µs", [mean_time("gradw", rows) for rows in columns.values()]),
            line("PyTorch, mean µs", [mean_time("pytorch", rows) for rows in columns.values()]),
        ]
    )


def draw_panel(axes: Axes, name: str, columns: Columns, families: list[str]) -> None:
    """A line for each column, with a dot for each layer's weight gradient."""
    axes.axvline(1, color="0.3", linewidth=1)
    for height, rows in enumerate(columns.values()):
        for number, family in enumerate(families):
            ratios = [ratio(row, "grad_us") for row in rows if row["family"] == family]
            lane = height + 0.4 * ((number + 0.5) / len(families) - 0.5)
            colour = COLOURS[number % len(COLOURS)]
            axes.plot(ratios, [lane] * len(ratios), "o", color=colour, alpha=0.6, ms=5, mew=0, label=family)
        mean = mean_ratio(rows, "grad_us")
        axes.plot(mean, height, "D", color="black", mec="white", ms=8, label="geometric mean")
        axes.text(mean, height - 0.3, f"{mean:.2f}", ha="center", weight="bold")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.set_yticks(range(len(columns)), map(title, columns))
    axes.set(title=f"{name}.json", xlabel="PyTorch's time over gradw's", ylim=(len(columns) - 0.5, -0.7))
    axes.grid(axis="x", color="0.9")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)


def draw(lists: dict[str, Columns], families: list[str], heading: str, path: Path) -> None:
    size = (10, 1.6 + 0.55 * max(map(len, lists.values())))
    figure, (panels,) = pyplot.subplots(
        1, len(lists), figsize=size, sharex=True, sharey=True, squeeze=False, layout="constrained"
    )
    for axes, (name, columns) in zip(panels, lists.items(), strict=True):
        draw_panel(axes, name, columns, families)
    marks = {line.get_label(): line for line in panels[0].lines[1:]}
    figure.legend(marks.values(), marks, loc="outside lower center", ncols=len(marks), frameon=False)
    figure.suptitle(heading, fontsize=10)
    figure.savefig(path, dpi=130, metadata={"Date": None})


@click.command(help=__doc__)
@click.argument("results", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--chart", type=click.Path(dir_okay=False, path_type=Path), help="An SVG or PNG file.")
def main(results: Path, chart: Path | None) -> None:
    rows = read_rows(results)
    names, present = (list(dict.fromkeys(axis)) for axis in zip(*rows, strict=True))
    untimed = [f"{n} in {c}" for c in present for n in names if "gradw" not in rows.get((n, c), {})]
    if untimed:
        raise click.ClickException(f"the means would leave out {', '.join(untimed)}")
    lists: dict[str, Columns] = {}
    for row in (rows[name, column] for column in COLUMNS if column in present for name in names):
        lists.setdefault(row["list"], {}).setdefault(row["column"], []).append(row)
    heading = "; ".join(
        dict.fromkeys(f"{row['device']}; {row['pytorch']['version']}" for row in rows.values())
    )
    if not all(row["side_by_side"] for row in rows.values()):
        heading += "; PyTorch's times are from an earlier run"
    if chart:
        draw(lists, list(dict.fromkeys(row["family"] for row in rows.values())), heading, chart)
    click.echo(f"{heading}.\n{CAPTION}")
    for name, columns in lists.items():
        click.echo(f"`{name}.json`:\n\n{table(columns)}\n")
        for line in (line for column in columns.values() for line in shortfalls(column)):
            click.echo(line, err=True)


if __name__ == "__main__":
    main()
