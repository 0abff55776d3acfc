"""`gradw conv`, `fc`, `scale` and `step`: from flags to a request."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from typing import Any

import click

from gradw.cli import options
from gradw.cli.failures import refused_by_all_ranks
from gradw.cli.topics import TopicCommand
from gradw.cli.values import LOCATION
from gradw.engine.command.request import Checks, Inputs, Outputs, Request
from gradw.engine.errors import InputError
from gradw.engine.files.location import Location
from gradw.engine.layers.kinds import KINDS
from gradw.engine.layers.settings import NAMES, Settings
from gradw.engine.optimizers.optimizer import Optimizer
from gradw.engine.step.device_names import check_device

COMMAND_LINE = "gradw.command_line"
"""Its key in click's `Context.meta`."""

Flags = dict[str, Any]

_LOCATIONS = """

A BATCH is FILE or FILE:/group, and several make one step. In an option, :/path is in the batch's own file."""


class _StepCommand(TopicCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with refused_by_all_ranks("--mpi" in args):
            return super().parse_args(ctx, args)


def _command(name: str, settings: Collection[str], about: str, *examples: str) -> click.Command:
    kind = name if name in KINDS else None
    parameters = [
        click.Argument(["batches"], nargs=-1, metavar="BATCH...", **LOCATION),
        *(options.LAYER_INPUTS if kind else options.MODEL_INPUTS),
        *options.settings(settings),
        *options.UPDATE,
        *(options.PREVIOUS_MOMENTUM if kind else ()),
        *options.OUTPUTS,
        *options.CHECKS,
        *options.DEVICE,
        *options.REPORTS,
    ]
    epilog = "\n  ".join(["\b\nExamples:", *examples])
    return _StepCommand(
        name, params=parameters, callback=partial(_run, kind), help=about + _LOCATIONS, epilog=epilog
    )


def _run(kind: str | None, **flags: Any) -> None:
    context = click.get_current_context()
    with refused_by_all_ranks(flags["mpi"]):
        outputs = Outputs(**fields_of(Outputs, flags), command=context.meta[COMMAND_LINE])
        checks = Checks(**fields_of(Checks, flags), gradients_only=flags["grad_only"])
        inputs, optimizer = _inputs(kind, flags), _optimizer(flags, checks)
        inputs = replace(inputs, may_be_empty=optimizer is None and (bool(checks) or flags["each"]))
        request = Request(inputs, optimizer, outputs, flags["grad_scale"], checks)
        check_device(flags["device"])
        if flags["junit"] and not checks:
            raise InputError("--junit writes the verdicts of --verify or --expect; pass one of them")

    if flags["device"] in ("auto", "gpu") and not (flags["mpi"] or request.only_expects):
        from gradw.kernels.runtime import head_start

        head_start.begin(_worth_pinning(inputs, flags["max_memory"]))

    from gradw.cli import session  # Only now, since it brings pyopencl and h5py.

    context.exit(session.run(request, session.Flags(**fields_of(session.Flags, flags))))


def _worth_pinning(inputs: Inputs, max_memory: int | None) -> int:
    """Bytes that the step will surely want, to judge by the size of its first batch."""
    with suppress(OSError):
        share = inputs.batches[0].file.stat().st_size // 4 if inputs.batches[0].file else 0
        return min(share, max_memory // 2) if max_memory else share
    return 0


def _inputs(kind: str | None, flags: Flags) -> Inputs:
    given = fields_of(Inputs, flags)
    activations, gradients = flags.get("activations"), flags.get("gradients")
    if not flags["batches"] and activations and gradients and (file := activations.file or gradients.file):
        # The activations' group stands for the batch: it gives the attributes and the default parameters.
        group = activations.path and activations.path.rpartition("/")[0]
        given["batches"] = (Location(file, group or None),)
    return Inputs(kind, settings=Settings.from_flags({name: flags.get(name) for name in NAMES}), **given)


def optimizer_fields(flags: Flags) -> Flags:
    given = fields_of(Optimizer, flags)
    given |= {"name": flags["optimizer"] or "sgd", "master": not flags["no_master"]}
    given["lr_scale"] = dict(flags["lr_scale"])
    return given


def _optimizer(flags: Flags, checks: Checks) -> Optimizer | None:
    given = optimizer_fields(flags)
    only_checks = checks and not (flags["out"] or flags["in_place"])
    if flags["grad_only"] or (only_checks and flags["lr"] is None and given["name"] != "cldnn"):
        given["lr"] = flags["lr"] or 0.0
        Optimizer(**given)  # Unused, but a wrong flag is still wrong.
        return None
    if flags["optimizer"] is None and (flags.get("prev_weights_grad") or flags.get("prev_bias_grad")):
        raise InputError(
            "a previous momentum needs an explicit --optimizer: cldnn's and Caffe's includes the learning"
            " rate, and sgd's does not"
        )
    return Optimizer(**given)


def fields_of(record: Any, flags: Flags) -> Flags:
    """The flags that a dataclass has fields for."""
    return {field.name: flags[field.name] for field in fields(record) if field.name in flags}


conv = _command(
    "conv",
    KINDS["conv"],
    "One optimizer step on a convolution, in 1 to 3 dimensions.",
    "gradw conv layer.h5 --padding 1 --lr 0.01 --momentum 0.9 -o next.h5",
    "gradw conv batch.h5 --layout nhwc --kernel-size 3 --grad-only -o dw.h5",
    "gradw conv cases/*.h5 --each --expect :/dw --junit verdicts.xml",
)
fc = _command(
    "fc",
    KINDS["fc"],
    "One optimizer step on a fully connected layer.",
    "gradw fc shard-*.h5 --weights head.h5 --optimizer adamw --lr 1e-3 --in-place",
)
scale = _command(
    "scale",
    KINDS["scale"],
    "One optimizer step on y = x*weights[c] + bias[c].\n\n"
    "Given the normalised input, that is the trainable part of batch and layer normalisation.",
    "gradw scale norm.h5 --layout channels-last --lr 0.01 -o next.h5",
)
embedding = _command(
    "embedding",
    KINDS["embedding"],
    "One optimizer step on an embedding table.\n\nThe activations are the indices.",
    "gradw embedding tokens.h5 --weights table.h5 --padding-index 0 --lr 0.1 --in-place",
)
step = _command(
    "step",
    NAMES,
    "One optimizer step on every layer of a model.\n\n"
    "A layer is a group with `activations`, `gradients` and the attribute `kind`: conv, fc, scale or"
    " embedding. One of the kind `given` has only its parameter's gradient, as do the files of --grad-only.",
    "gradw step batch.h5 --weights model.h5 --optimizer adam --lr 1e-3 --clip-norm 1 --in-place",
    "mpiexec -n 8 gradw step shard-*.h5 --mpi --weights model.h5 --lr 0.1 -o next.h5",
)
