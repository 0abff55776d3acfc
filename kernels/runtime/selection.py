"""The most preferred plan that really works on a device."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from math import prod
from typing import NamedTuple

import pyopencl as cl

from gradw.kernels import selector
from gradw.kernels.plan import Declined, Plan, Source
from gradw.kernels.problem import Problem
from gradw.kernels.runtime import choices, trial
from gradw.kernels.runtime.device import Device

MOST_QUOTED = 400
"""Characters of a driver's complaint."""


class Selection(NamedTuple):
    plan: Plan
    verdicts: dict[str, str]
    """Why each family was or was not chosen."""
    failures: list[str]
    """Of plans that would have come first. The user should be told."""


def prepare(
    device: Device,
    wanted: Iterable[tuple[Problem, str]],
    forced: str | None = None,
    others: Iterable[Source] = (),
) -> None:
    """Builds side by side what `select` will choose for these problems and rules, and the `others`."""
    from gradw.kernels.runtime import precompile  # Here, since its imports take 10 ms and a CPU needs none.

    sources = list(others)
    with suppress(Declined):  # `select` will say so again, to a caller that knows the layer.
        for problem, rule in wanted:
            for plan, _ in choices.first_choice(problem, device.traits, forced).preferred:
                sources += plan.sources(rule)
        precompile.precompile(device, sources)
        precompile.load(device, sources)


def select(
    problem: Problem, device: Device, forced: str | None = None, rule: str = "sum", tries: bool = True
) -> Selection:
    """The first plan of the ranking that builds and runs rightly, for epilogues that follow `rule`.

    The ranking ignores the rule, so that a fused update has the bits of a sum followed by an update.
    A caller that checks every result itself can do without `tries`.
    """
    ranking = choices.first_choice(problem, device.traits, forced)
    verdicts, failures = dict(ranking.verdicts), []
    for plan, merit in chain(ranking.preferred, _runners_up(problem, device, forced)):
        if refused := refusal(problem, plan, device, rule, tries):
            verdicts[plan.kernel] = refused
            failures.append(f"the kernel {plan.kernel} is not used on {device.name}: {refused}")
        else:
            return Selection(plan, verdicts | {plan.kernel: f"chosen: {merit}"}, failures)
    raise Declined(
        "; ".join(f"{name}: {verdicts[name]}" for name in ([forced] if forced else selector.FAMILIES))
    )


def _runners_up(problem: Problem, device: Device, forced: str | None) -> Iterator[tuple[Plan, str]]:
    yield from selector.rank(problem, device.traits, forced).preferred[1:]


def refusal(problem: Problem, plan: Plan, device: Device, rule: str, tries: bool = True) -> str | None:
    """Builds the plan's programs and tries them, and says why if they do not work."""
    try:
        for launch in plan.launches:
            device.program(source := launch.source_for(rule))
            # NVIDIA's driver runs larger work-groups than it reports, so there the trial decides.
            if device.traits.nvidia_driver:
                continue
            kernel = device.shared_kernel(source, launch.name)
            limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device.handle)
            if prod(launch.group_size) > limit:
                return f"the driver refused it: {launch.name} may have only {limit} work-items in a group"
        return trial.failure(device, problem, plan, rule) if tries else None
    except cl.MemoryError:
        raise  # The choice, and so the bits, must not depend on what else holds memory.
    except cl.Error as error:
        return f"the driver refused it: {' '.join(str(error).split())[:MOST_QUOTED]}"
