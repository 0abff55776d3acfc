"""The list of kernel families, and the ranking of their plans."""

from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from typing import NamedTuple

from gradw.kernels import tuning
from gradw.kernels.plan import Declined, Plan
from gradw.kernels.problem import Problem
from gradw.kernels.traits import Traits

Family = Callable[[Problem, Traits], list[Plan]]


def _family(module: str, function: str = "plans", only_on: str | None = None) -> Family:
    """Imports a family only when its kind of device asks: importing them all takes 0.1 s."""

    def plans(problem: Problem, traits: Traits) -> list[Plan]:
        if only_on and traits.is_cpu != (only_on == "CPU"):
            raise Declined(f"it needs a {only_on}")
        family: Family = getattr(import_module(f"gradw.kernels.{module}"), function)
        return family(problem, traits)

    return plans


FAMILIES: dict[str, Family] = {
    "cpu_small": _family("cpu.small", only_on="CPU"),
    "cpu_vector": _family("cpu.vector", only_on="CPU"),
    "cpu_grouped": _family("cpu.vector", "grouped_plans", only_on="CPU"),
    "cpu_winograd": _family("cpu.vector", "winograd_plans", only_on="CPU"),
    "cpu_depthwise": _family("cpu.depthwise", only_on="CPU"),
    "gpu_small": _family("gpu.small", only_on="GPU"),
    "wgmma": _family("hopper.wgmma", only_on="GPU"),
    "windowed": _family("hopper.windowed", only_on="GPU"),
    "depthwise": _family("gpu.depthwise", only_on="GPU"),
    "gathered": _family("ampere.gathered", only_on="GPU"),
    "direct": _family("gpu.direct", only_on="GPU"),
    "thin": _family("ampere.thin", only_on="GPU"),
    "mma": _family("ampere.mma", only_on="GPU"),
    "tiled": _family("gpu.tiled"),
}
"""Each gives its candidate plans for a problem, or raises `Declined`."""
GENERAL = frozenset({"cpu_small", "gpu_small"})
"""They come first whenever they offer a plan, since one program serves every problem that they take."""


class Ranking(NamedTuple):
    preferred: list[tuple[Plan, str]]
    """A tuned plan, then each family's best by its estimate; each with what speaks for it."""
    verdicts: dict[str, str]


def rank(problem: Problem, traits: Traits, forced: str | None = None) -> Ranking:
    offered, verdicts = offers(problem, traits, forced)
    bests = sorted((plans[0] for plans in offered.values()), key=preference)
    preferred = [(plan, f"{plan.settings}, estimated at {plan.seconds * 1e6:.0f} us") for plan in bests]
    behind = "not worth building" if GENERAL & offered.keys() else "slower"
    verdicts |= {plan.kernel: f"{behind}: {merit}" for plan, merit in preferred}

    winner = tuning.recall(problem, traits)
    if winner and forced in (None, winner.kernel):
        tuned = next((plan for plan in offered.get(winner.kernel, ()) if winner.describes(plan)), None)
        if tuned:
            preferred.insert(
                0, (tuned, f"{tuned.settings}, tuned: measured at {winner.seconds * 1e6:.0f} us")
            )
        else:
            verdicts["tuning"] = f"ignored: {winner.kernel} has changed since; run gradw tune again"
    return Ranking(preferred, verdicts)


def preference(plan: Plan) -> tuple[bool, float]:
    """Lower is better."""
    return plan.kernel not in GENERAL, plan.seconds


def offers(
    problem: Problem, traits: Traits, forced: str | None = None
) -> tuple[dict[str, list[Plan]], dict[str, str]]:
    """Each willing family's plans, lowest estimate first; and by family, why there are none."""
    if forced is not None and forced not in FAMILIES:
        raise Declined(f"there is no kernel {forced!r}; the kernels are {', '.join(FAMILIES)}")
    answers = {
        name: _answer(family, problem, traits) if forced in (None, name) else f"{forced} was forced"
        for name, family in FAMILIES.items()
    }
    return (
        {name: answer for name, answer in answers.items() if isinstance(answer, list)},
        {name: answer if isinstance(answer, str) else "" for name, answer in answers.items()},
    )


@lru_cache(maxsize=4096)
def _answer(family: Family, problem: Problem, traits: Traits) -> list[Plan] | str:
    try:
        return sorted(family(problem, traits), key=lambda plan: plan.seconds)
    except Declined as reason:
        return f"declined: {reason}"
