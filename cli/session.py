"""Starts the steps of a request, and tells the user what became of each."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gradw.cli import failures
from gradw.cli.progress import progress_bar
from gradw.cli.summary import Summary, tally
from gradw.engine.command.request import Request
from gradw.engine.command.session import Session
from gradw.engine.step.options import DeviceOptions
from gradw.engine.step.ranks import MpiRanks, Ranks
from gradw.kernels.problem import Math
from gradw.kernels.runtime import host


@dataclass(frozen=True)
class Flags:
    """Those that say how to run and report, rather than what to compute."""

    device: str
    kernel: str | None
    math: Math
    max_memory: int | None
    mpi: bool
    each: bool
    explain: bool
    as_json: bool
    quiet: bool
    junit: Path | None
    plot: Path | None


def run(request: Request, flags: Flags) -> int:
    """The exit code, which is the same on every rank."""
    ranks = MpiRanks() if flags.mpi else Ranks()
    chatty = ranks.first and not flags.quiet
    try:
        with ranks.together():
            options = _device_options(request, flags, ranks, chatty)
            host.keep_until_exit(options)
            session = Session(request, options, each=flags.each, junit=flags.junit, plot=flags.plot)
        for outcome in session.steps(partial(progress_bar, shown=chatty)):
            summary = Summary(outcome, flags.each, ranks.count)
            if ranks.first:
                with failures.only_reported(session.committed):
                    _tell(summary, flags)
            if outcome.error:
                failures.report_once(outcome.error, ranks, summary.prefix)
        with failures.only_reported(session.committed, speaks=ranks.first):
            if flags.each and chatty and not flags.as_json:
                failures.show(tally(session.outcomes))
            session.finish()
        return session.exit_code
    except Exception as error:
        return failures.report_once(error, ranks)


def _device_options(request: Request, flags: Flags, ranks: Ranks, chatty: bool) -> DeviceOptions:
    # To judge somebody else's result takes no kernel, so none is compiled unless a device is named.
    unneeded = request.only_expects and flags.device == "auto" and not flags.kernel
    options = DeviceOptions(
        "numpy" if unneeded else flags.device, flags.kernel, flags.math, flags.max_memory, ranks
    )
    if chatty:
        options.note = failures.say
    return options


def _tell(summary: Summary, flags: Flags) -> None:
    if flags.explain:
        failures.show(*summary.explanation(), err=flags.as_json)
    if flags.as_json:
        failures.show(*summary.json())
    elif not flags.quiet:
        failures.show(*summary.text())
