"""The step on an OpenCL device."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from math import prod

from gradw.engine.dtypes import Array, Floats
from gradw.engine.errors import DeviceError, InputError
from gradw.engine.layers.given import GivenSlice
from gradw.engine.layers.slices import AnySlice, Slice
from gradw.engine.optimizers.state import MASTER, Update
from gradw.engine.optimizers.table import OPTIMIZERS
from gradw.engine.step.backend import Choice
from gradw.engine.step.feeding import Feeder
from gradw.engine.step.paging import PagedPiece, Pager
from gradw.engine.step.work import CLIP_EPSILON, Group, Output, Paths, Progress, Step
from gradw.engine.tensors import DELTA, GRAD, VALUES
from gradw.kernels import embedding
from gradw.kernels.coefficients import MAX_SLOTS
from gradw.kernels.embedding import EmbeddingProblem
from gradw.kernels.norms import Norms
from gradw.kernels.plan import Declined
from gradw.kernels.problem import FLOAT_BYTES, Math, Problem
from gradw.kernels.runtime import input_gradient, selection
from gradw.kernels.runtime.device import Buffer, Device, DriverError, OutOfMemory
from gradw.kernels.runtime.epilogues import ParameterBuffers, Sum
from gradw.kernels.runtime.execute import BoundPlan
from gradw.kernels.runtime.update import Piece, Updater, type_code
from gradw.kernels.runtime.update import source as update_source


class OpenclBackend:
    def __init__(self, device: Device, kernel: str | None, math: Math, note: Callable[[str], None]) -> None:
        self.device = device
        self.name = device.name
        self.is_gpu = not device.traits.is_cpu
        self.largest_buffer = device.traits.max_buffer_bytes
        self.feeder = Feeder(device)
        self._kernel = kernel
        self._math = math
        self._note = note
        self._plans: dict[tuple[Problem | EmbeddingProblem, str], tuple[BoundPlan, Choice]] = {}

    def gradient_budget(self, max_memory: int) -> int:
        """A CPU's gradients lie in the host's memory, which the user has bounded."""
        return self.device.traits.memory_bytes // 2 if self.is_gpu else max_memory // 2

    @contextmanager
    def pipeline(
        self, step: Step, groups: Sequence[Group], output: Output, max_memory: int, progress: Progress
    ) -> Iterator["_Pipeline"]:
        with self.working(), ExitStack() as running:
            running.callback(self.device.queue.finish)
            yield _Pipeline(self, step, groups, output, max_memory, progress, running)

    def input_gradient(self, slices: Iterable[Slice], weights: Array) -> Iterable[tuple[Slice, Array]]:
        with self.working():
            held = self.device.copy_of(weights)
            for part in slices:
                given = self.device.upload(part.gradients.read())
                result = input_gradient.run(self.device, part.problem, held, given, part.transposed)
                yield part, self.device.download(result, prod(part.activations.shape))

    def prepare(self, slices: Sequence[AnySlice], rule: str) -> None:
        """Builds their kernels side by side, and that of the update by `rule`."""
        if self.is_gpu:
            traits, problems = self.device.traits, dict.fromkeys(part.problem for part in slices)
            tables = [embedding.plan(each, traits) for each in problems if isinstance(each, EmbeddingProblem)]
            others = [source for plan in tables for source in plan.sources(Sum.rule)]
            new = [
                each for each in problems if isinstance(each, Problem) and (each, Sum.rule) not in self._plans
            ]
            wanted = [(replace(problem, math=self._math), Sum.rule) for problem in new]
            selection.prepare(self.device, wanted, self._kernel, [update_source(traits, rule), *others])
            # Now, since the threads that read the batch would keep taking the interpreter's lock.
            for problem in new:
                self.plan(problem)
        else:
            self.device.build_aside(update_source(self.device.traits, rule))

    def add(
        self, part: AnySlice, inputs: list[Buffer], sums: list[Sum], updater: Updater, scale: float = 1.0
    ) -> Choice:
        """Enqueues a slice's work."""
        if isinstance(part, GivenSlice):
            source, span = part.gradients
            updater.add(sums[0], span.start, len(span), inputs[0], source.dtype, scale * part.share)
            return Choice(part.problem, "given", {"given": "chosen: the gradient is only added"})
        plan, choice = self.plan(part.problem)
        plan.run(inputs[0], inputs[1], sums, scale * part.share)
        return choice

    def plan(
        self, problem: Problem | EmbeddingProblem, rule: str = Sum.rule, family: str | None = None
    ) -> tuple[BoundPlan, Choice]:
        """Chosen and bound once, for epilogues that follow the rule. `--kernel` overrules `family`."""
        if (known := self._plans.get((problem, rule))) is None:
            posed = replace(problem, math=self._math) if isinstance(problem, Problem) else problem
            plan, verdicts, failures = self._select(posed, rule, self._kernel or family)
            for failure in failures:
                self._note(failure)
            known = BoundPlan(self.device, plan, rule), Choice(str(posed), plan.kernel, verdicts)
            self._plans[problem, rule] = known
        return known

    def _select(
        self, problem: Problem | EmbeddingProblem, rule: str, family: str | None
    ) -> selection.Selection:
        if isinstance(problem, EmbeddingProblem):
            plan = embedding.plan(problem, self.device.traits)
            return selection.Selection(plan, {plan.kernel: f"chosen: {plan.settings}"}, [])
        try:
            return selection.select(problem, self.device, family, rule)
        except Declined as reason:
            if self._kernel:
                raise InputError(f"--kernel {self._kernel} cannot run on {self.name}: {reason}") from None
            raise DeviceError(f"no kernel runs on {self.name}: {reason}") from None

    @contextmanager
    def working(self) -> Iterator[None]:
        try:
            yield
        except DriverError as error:
            raise self.failure(error) from error

    def failure(self, error: DriverError) -> DeviceError:
        hint = "; a smaller --max-memory may help" if isinstance(error, OutOfMemory) else ""
        return DeviceError(f"{self.name} failed: {error}{hint}")


class _Pipeline:
    """Each method reports the driver's errors itself, since the ranks must hear of them before they go on."""

    def __init__(
        self,
        backend: OpenclBackend,
        step: Step,
        groups: Sequence[Group],
        output: Output,
        max_memory: int,
        progress: Progress,
        running: ExitStack,
    ) -> None:
        self.choices: dict[str, list[Choice]] = {}
        self._backend, self._device, self._step = backend, backend.device, step
        self._max_memory, self._progress, self._running = max_memory, progress, running
        segments = [segment for group in groups for segment in group.segments()]
        self._pager = running.enter_context(closing(Pager(self._device, step, segments, output, max_memory)))
        self._pieces = self._pager.pieces()
        self._rule = next(
            (OPTIMIZERS[update.rule.name].device_rule for update in step.updates.values()), "sgd"
        )
        self._updater = Updater(
            self._device, {segment.path: segment.size for segment in segments}, self._rule
        )
        self._statistics = self._updater.new_statistics()
        self._clip_factor: Buffer | None = None

    def sum(self, groups: Sequence[Group]) -> Iterator[dict[Paths, Sum]]:
        slices = [term.slice for group in groups for term in group.terms]
        arrivals = self._running.enter_context(
            closing(self._backend.feeder.arrivals(slices, self._max_memory))
        )
        with self._backend.working():
            if self._step.updates:
                self._pager.read_ahead()
            self._backend.prepare(slices, self._rule)
            for group in groups:
                sums = {paths: Sum(self._device, size) for paths, size in group.sizes.items()}
                for layer, part, gradients in group.terms:
                    choice = self._backend.add(
                        part, next(arrivals), [sums[paths] for paths in gradients], self._updater
                    )
                    if choice not in (choices := self.choices.setdefault(layer, [])):
                        choices.append(choice)
                    self._progress(part.nbytes)
                yield sums
            arrivals.close()

    def to_host(self, gradient: Sum) -> Floats:
        with self._backend.working():
            return gradient.read()

    def from_host(self, gradient: Floats) -> Sum:
        with self._backend.working():
            return Sum(self._device, gradient.size, gradient)

    def measure(self, group: Group, gradients: Mapping[Paths, Sum]) -> None:
        with self._backend.working():
            for path, paths, offset, size in group.segments():
                piece = Piece(size, offset, self._updater.first_block(path))
                self._updater.measure(piece, gradients[paths].values, self._step.grad_scale, self._statistics)
            for gradient in gradients.values():
                gradient.lost = None

    def clip(self) -> None:
        assert self._step.clip_norm is not None
        with self._backend.working():
            self._clip_factor = self._updater.clip_factor(
                self._statistics, self._step.clip_norm, CLIP_EPSILON
            )

    def update(self, group: Group, gradients: Mapping[Paths, Sum]) -> None:
        remaining = sum(group.sizes.values())
        with self._backend.working():
            while remaining:
                piece, page = next(self._pieces)
                self._update_piece(piece, page, gradients[piece.segment.gradient].values)
                remaining -= piece.size
                self._progress(FLOAT_BYTES * piece.size)

    def finish(self) -> dict[str, Norms]:
        with self._backend.working():
            next(self._pieces, None)  # Writes the last pages.
            return self._updater.read_norms(self._statistics)

    def _update_piece(self, paged: PagedPiece, page: Buffer, gradient: Buffer) -> None:
        path, columns = paged.segment.path, paged.columns
        update = self._step.updates.get(path)
        slots = _device_slots(update)
        offsets = {part: column.offset for part, column in columns.items()}
        piece = Piece(
            count=paged.size,
            gradient=paged.segment.offset + paged.start,
            first_block=self._updater.first_block(path, paged.start),
            values=offsets.get(VALUES, 0),
            master=offsets.get(MASTER, 0),
            slots=tuple(offsets.get(slot, 0) for slot in slots),
            recorded=offsets.get(GRAD, 0),
            deltas=offsets.get(DELTA, 0),
            type=type_code(update.tensor.dtype if update else "float32"),
        )
        recorded, deltas = (page if part in columns else None for part in (GRAD, DELTA))
        if update is None:
            self._updater.measure(piece, gradient, self._step.grad_scale, self._statistics, recorded)
            return
        state = [columns.get(part) for part in (MASTER, *slots)]
        old = ParameterBuffers(page, *(page if column and column.source else None for column in state))
        new = ParameterBuffers(page, *(page if column else None for column in state))
        rule = update.rule.on_device(self._step.grad_scale)
        rule.coefficients.exact_decay = update.tensor.is_float64
        self._updater.update(
            piece, rule, gradient, self._clip_factor, old, new, self._statistics, recorded, deltas
        )


def _device_slots(update: Update | None) -> tuple[str, ...]:
    """The names of the device rule's slots, with an empty one for each that it lacks."""
    names = tuple(OPTIMIZERS[update.rule.name].slots) if update else ()
    return names + ("",) * (MAX_SLOTS - len(names))
