"""A step on parameters that stay on the device. It is planned once for its shapes, and never waits."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import NamedTuple, Protocol, runtime_checkable

from gradw.engine.dtypes import HOLDERS
from gradw.engine.layers.embedding import Indices
from gradw.engine.layers.flat import FlatRange
from gradw.engine.layers.geometry import NO_BORDER
from gradw.engine.layers.layer import Layer
from gradw.engine.layers.regions import Region
from gradw.engine.layers.slices import AnySlice, Slice
from gradw.engine.step.backend import Choice
from gradw.engine.step.opencl_backend import OpenclBackend
from gradw.engine.step.report import LayerReport, layer_reports
from gradw.engine.step.work import CLIP_EPSILON, Group, Paths, Step, Term, list_work
from gradw.kernels.coefficients import DeviceRule
from gradw.kernels.norms import Norms
from gradw.kernels.runtime.device import Buffer, Device
from gradw.kernels.runtime.epilogues import FusedUpdate, ParameterBuffers, Sum
from gradw.kernels.runtime.update import Piece, Updater, type_code


@runtime_checkable
class Resident(Protocol):
    def buffer(self, device: Device) -> Buffer:
        """The whole tensor, as kernels take it."""


class Transition(NamedTuple):
    """Where a parameter and its state are before and after the step. The two may be the same."""

    old: ParameterBuffers
    new: ParameterBuffers


class _Term(NamedTuple):
    layer: str
    slice: AnySlice
    gradients: tuple[Paths, ...]
    inputs: list[Callable[[Device], Buffer]]


class ResidentStep:
    def __init__(self, backend: OpenclBackend, layers: Sequence[Layer], slice_bytes: int) -> None:
        """The layers' tensors may hold other values at each step."""
        self._backend, self._device = backend, backend.device
        groups = list_work(layers, slice_bytes)
        self._groups = [
            (group, [_Term(*term, [_getter(each) for each in term.slice.inputs]) for term in group.terms])
            for group in groups
        ]
        self._sizes = {segment.path: segment.size for group in groups for segment in group.segments()}
        self._updaters: dict[str, Updater] = {}
        self._pieces: dict[tuple[str, str], Piece] = {}

    def gradients(self, grad_scale: float) -> dict[str, Buffer]:
        updater = self._updater("sgd")
        return {
            path: total.values
            for group, terms in self._groups
            for (path,), total in self._sums(group, terms, updater, {}, grad_scale).items()
        }

    def run(
        self, step: Step, transitions: Mapping[str, Transition], in_place: bool
    ) -> Callable[[], list[LayerReport]]:
        """What it returns waits for the device, and raises if anything was not finite."""
        rules = {path: update.rule.on_device(step.grad_scale) for path, update in step.updates.items()}
        choices: dict[str, list[Choice]] = {}
        fused: dict[str, FusedUpdate] = {}
        apart = []
        for group, terms in self._groups:
            if step.clip_norm is None and _can_fuse(group, step):
                fused |= self._fuse(terms[0], rules, transitions, choices)
            else:
                apart.append((group, terms))
        read_norms = self._sum_and_update(apart, step, rules, transitions, choices) if apart else dict
        self._device.queue.flush()

        def reports() -> list[LayerReport]:
            with self._backend.working():
                norms = read_norms() | {path: each.read_norms() for path, each in fused.items()}
            consequence = "so the parameters are spoilt" if in_place else "so this result must not be used"
            return layer_reports(step, norms, choices, consequence)

        return reports

    def _sum_and_update(
        self,
        groups: list[tuple[Group, list[_Term]]],
        step: Step,
        rules: Mapping[str, DeviceRule],
        transitions: Mapping[str, Transition],
        choices: dict[str, list[Choice]],
    ) -> Callable[[], dict[str, Norms]]:
        updater = self._updater(next(iter(rules.values())).name)
        statistics = updater.new_statistics()
        waiting: dict[str, Buffer] = {}
        clip_factor = None

        def update(path: str, gradient: Buffer) -> None:
            piece = self._piece(updater, path, step)
            updater.update(piece, rules[path], gradient, clip_factor, *transitions[path], statistics)

        for group, terms in groups:
            for (path,), total in self._sums(group, terms, updater, choices).items():
                if step.clip_norm is None:
                    update(path, total.values)
                else:
                    updater.measure(
                        self._piece(updater, path, step), total.values, step.grad_scale, statistics
                    )
                    waiting[path] = total.values
        if step.clip_norm is not None:
            clip_factor = updater.clip_factor(statistics, step.clip_norm, CLIP_EPSILON)
            for path, gradient in waiting.items():
                update(path, gradient)
        return lambda: updater.read_norms(statistics)

    def _sums(
        self,
        group: Group,
        terms: list[_Term],
        updater: Updater,
        choices: dict[str, list[Choice]],
        scale: float = 1.0,
    ) -> dict[Paths, Sum]:
        sums = {paths: Sum(self._device, size) for paths, size in group.sizes.items()}
        for layer, part, gradients, inputs in terms:
            buffers = [get(self._device) for get in inputs]
            choice = self._backend.add(part, buffers, [sums[paths] for paths in gradients], updater, scale)
            choices.setdefault(layer, []).append(choice)
        return sums

    def _fuse(
        self,
        term: _Term,
        rules: Mapping[str, DeviceRule],
        transitions: Mapping[str, Transition],
        choices: dict[str, list[Choice]],
    ) -> dict[str, FusedUpdate]:
        assert isinstance(term.slice, Slice)
        epilogues = {}
        for (path,) in term.gradients:
            epilogues[path] = FusedUpdate(self._device, rules[path], *transitions[path])
        plan, choice = self._backend.plan(term.slice.problem, rules[path].name)
        x, dy = (get(self._device) for get in term.inputs)
        plan.run(x, dy, list(epilogues.values()), term.slice.share)
        choices[term.layer] = [choice]
        return epilogues

    def _updater(self, rule: str) -> Updater:
        if rule not in self._updaters:
            self._updaters[rule] = Updater(self._device, self._sizes, rule)
        return self._updaters[rule]

    def _piece(self, updater: Updater, path: str, step: Step) -> Piece:
        dtype = step.updates[path].tensor.dtype
        if (piece := self._pieces.get((path, dtype))) is None:
            piece = Piece(self._sizes[path], first_block=updater.first_block(path), type=type_code(dtype))
            self._pieces[path, dtype] = piece
        return piece


def _can_fuse(group: Group, step: Step) -> bool:
    """One kernel must finish all the group's gradients, and the parameters must be float32."""
    match group.terms:
        case [Term(_, Slice(share=1), gradients)] if len(gradients) == len(group.sizes):
            return all(step.updates[path].tensor.dtype == "float32" for (path,) in gradients)
    return False


def _getter(part: Region | FlatRange | Indices) -> Callable[[Device], Buffer]:
    """A whole tensor is used where it lies. A part of one, or a padded one, goes by way of the host."""
    if isinstance(part, Region | FlatRange) and isinstance(source := part.source, Resident):
        is_padded = isinstance(part, Region) and part.border != NO_BORDER
        if not is_padded and part.nbytes == prod(source.shape) * HOLDERS[source.dtype].itemsize:
            return source.buffer
    return lambda device: device.copy_of(part.read())
