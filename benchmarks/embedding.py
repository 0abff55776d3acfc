"""Times an embedding's gradient beside PyTorch's backward in deterministic mode, and checks both.

    python benchmarks/embedding.py --device gpu
    MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000 python benchmarks/embedding.py --device cpu

Both sides start from unsorted indices and float32 gradients on the device, and end with the whole dense
table: sorting and the zeros of unused rows count. On a GPU, PyTorch runs as a CUDA graph.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median

import click
import numpy as np
import torch
from numpy.typing import NDArray

from gradw.kernels import embedding
from gradw.kernels.embedding import EmbeddingProblem
from gradw.kernels.runtime import discovery, host, timing
from gradw.kernels.runtime.device import Device
from gradw.kernels.runtime.epilogues import Sum
from gradw.kernels.runtime.execute import BoundPlan

ENTRIES, WIDTH = 50_257, 768
ROUNDS, CALLS_PER_GRAPH = 7, 10
HEAP_GROWING_CALLS = 30
"""PyTorch's first tables on the CPU lie in fresh memory, whose page faults would flatter gradw."""
ERROR_BOUND = 1.5e-6


def draw(tokens: int, distribution: str) -> NDArray[np.int32]:
    """Zipf's law over shuffled entries, as in text; `padded` then makes nine tokens in ten the same."""
    rng = np.random.default_rng(0)
    weights = 1 / np.arange(1, ENTRIES + 1)
    indices = rng.choice(rng.permutation(ENTRIES), tokens, p=weights / weights.sum())
    if distribution == "padded":
        indices[rng.random(tokens) < 0.9] = ENTRIES - 1
    return indices.astype(np.int32)


def torch_seconds(call: Callable[[], object], on_gpu: bool) -> float:
    for _ in range(1 if on_gpu else HEAP_GROWING_CALLS):
        call()
    calls = 1
    if on_gpu:
        graph, calls = torch.cuda.CUDAGraph(), CALLS_PER_GRAPH
        with torch.cuda.graph(graph):
            for _ in range(calls):
                call()
        call = graph.replay

    def timed() -> float:
        start = time.perf_counter()
        call()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    return median(timed() for _ in range(ROUNDS))


def compare(device: Device, tokens: int, distribution: str, each_launch: bool) -> None:
    place = "cpu" if device.traits.is_cpu else "cuda"
    indices = draw(tokens, distribution)
    gradients = torch.randn(tokens, WIDTH, device=place)
    long_indices = torch.from_numpy(indices).to(place, torch.int64)
    backward = partial(torch.ops.aten.embedding_dense_backward, gradients, long_indices, ENTRIES, -1, False)
    truth = torch.zeros(ENTRIES, WIDTH, dtype=torch.float64, device=place)
    for part, rows in zip(long_indices.split(8192), gradients.split(8192), strict=True):
        truth.index_add_(0, part, rows.double())

    def error(found: torch.Tensor) -> float:
        return float((found.to(place).reshape(truth.shape) - truth).norm() / truth.norm())

    peer_seconds, peer_error = torch_seconds(backward, place == "cuda"), error(backward())
    on_host = gradients.cpu().numpy()
    plan = embedding.plan(EmbeddingProblem(tokens, ENTRIES, WIDTH), device.traits)
    buffers = device.upload(indices), device.upload(on_host)

    def run(bound: BoundPlan) -> Sum:
        bound.run(*buffers, [total := Sum(device, ENTRIES * WIDTH)])
        return total

    whole = partial(run, BoundPlan(device, plan, Sum.rule))
    seconds, own_error = (
        timing.median_seconds(device, [whole], ROUNDS),
        error(torch.from_numpy(whole().read())),
    )
    if not own_error <= ERROR_BOUND:
        raise click.ClickException(f"gradw's result is off by {own_error:.2g}")
    click.echo(
        f"{tokens:>7} {distribution:<7} gradw {seconds * 1e6:8.0f} us, error {own_error:.1e}   PyTorch"
        f" {peer_seconds * 1e6:8.0f} us, error {peer_error:.1e}   ratio {peer_seconds / seconds:.2f}"
    )
    for count in range(1, len(plan.launches) + 1) if each_launch else ():
        start = partial(run, BoundPlan(device, replace(plan, launches=plan.launches[:count]), Sum.rule))
        click.echo(
            f"  through {plan.launches[count - 1].name:<14}"
            f" {timing.median_seconds(device, [start]) * 1e6:8.1f} us"
        )


@click.command(help=__doc__)
@click.option("--device", "kind", type=click.Choice(["gpu", "cpu"]), default="gpu")
@click.option("--each-launch", is_flag=True, help="Also time gradw up to each of its launches.")
def main(kind: str, each_launch: bool) -> None:
    host.own()
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    device = Device(discovery.choose(kind).device)
    click.echo(f"{device.name}; PyTorch {torch.__version__}; a table of {ENTRIES} x {WIDTH}")
    for tokens in (8192, 262_144):
        for distribution in ("zipf", "padded"):
            compare(device, tokens, distribution, each_launch)


if __name__ == "__main__":
    main()
