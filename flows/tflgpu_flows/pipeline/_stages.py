"""The stages, as they run in a worker. Each gives back plain rows and text."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Literal, TypeVar, cast

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.inputs.steps import Steps, make_inputs, ordinary, validation_steps
from tflgpu_core.planning.delegation import not_loaded
from tflgpu_core.planning.litert.profile import predict
from tflgpu_core.planning.plan import Coverage, OpPlacement
from tflgpu_core.planning.transform import Transformed, transform
from tflgpu_core.rewrites.float_form import has_dynamic_range_weights
from tflgpu_core.targets.base import Compiler, Delegation, Runner, Target
from tflgpu_core.targets.isolated import Isolated
from tflgpu_core.targets.litert_cpu import LiteRtCpu
from tflgpu_core.targets.opencl.executable import Executable
from tflgpu_core.targets.opencl.model_cache import load_cached
from tflgpu_core.targets.opencl.roofline import KernelRates, Roofline, kernel_rates
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.targets.timing import take_turn
from tflgpu_core.tflite.dataflow import with_callees
from tflgpu_core.tflite.reader import open_model
from tflgpu_core.validation.case import Case
from tflgpu_core.validation.reference import Reference
from tflgpu_core.validation.verdict import validate
from tflgpu_core.workers.resources import MemoryCap
from tflgpu_core.workers.worker import Worker
from tflgpu_flows.paths import caches_in
from tflgpu_flows.pipeline.job import Job, threads_beside
from tflgpu_flows.results.rows import AccuracyRow, KernelRow, LatencyRow, ModelRow, OpRow, PassRow

Kind = TypeVar("Kind", bound="Stages")
Value = TypeVar("Value")

_PROFILE_REPEATS = 9


@dataclass
class Findings:
    """What stages add to the rows of a job."""

    model: ModelRow = field(default_factory=ModelRow)
    latency: LatencyRow = field(default_factory=LatencyRow)
    ops: Sequence[OpRow] = ()
    passes: Sequence[PassRow] = ()
    accuracy: Sequence[AccuracyRow] = ()
    kernels: Sequence[KernelRow] = ()
    artifact: tuple[Literal["plan_path", "graph_path", "source_path"], str, str] | None = (
        None  # Suffix, text.
    )


@dataclass(frozen=True)
class Load:
    """What it took to get a model ready, in milliseconds."""

    front_end_ms: float  # Reading, planning and the passes; 0 for a target that has no need of them.
    load_ms: float
    first_run_ms: float
    second_run_ms: float


class Stages:
    """Those that any target has. Each leaves here what the next one needs."""

    _runner: Runner
    _placements: Sequence[OpPlacement] | None = None
    _hazards: Sequence[tuple[str, ...]] = ()  # For each op, as the profile `litert` has them.

    def __init__(self, job: Job, target: Target) -> None:
        self.job, self.target = job, target

    def parse(self, sha256: str | None = None) -> Findings:
        self._plan, self._parse_ms = _timed(self.job.bound_entry.make_plan)
        plan, binding = self._plan, self.job.binding
        found = hashlib.sha256(plan.model.content).hexdigest()
        if sha256 not in (None, found):
            raise InvalidModelError(f"the file's sha256 is {found}, but {sha256} was expected")
        Case(plan, [], [], self.job.entry.tolerances).tolerances("fp32")  # An unknown output ends it early.
        columns: ModelRow = {
            "sha256": found,
            "file_bytes": len(plan.model.content),
            "input_shapes": [list(shape) for shape in plan.input_shapes],
            "bound_dimensions": binding.description if binding else None,
        }
        findings = self._describe_coverage(self._planned())
        findings.model |= columns
        return findings

    def predict(self) -> Findings:
        prediction = predict(self._plan, self.target.precision)
        self._hazards = [op.hazards for op in prediction.ops]
        return Findings({"litert_prediction": prediction.fault})

    def load(self) -> Delegation:
        load, self._prepare_ms = _timed(lambda: self.target.prepare(self._plan))
        self._runner, self._load_ms = _timed(load)
        return self._runner.delegation

    def compile(self) -> Findings:
        """Loads the model, and finds out where each op runs."""
        delegation = self.load()
        ops = self._placements = self.target.placements(self._plan, delegation)
        if self._hazards:
            ops = [replace(op, hazards=own) for op, own in zip(ops, self._hazards, strict=True)]
        findings = self._describe_coverage(ops)
        findings.latency["cold_compile_ms"] = self._load_ms
        found = findings.model["gpu_ops"] or 0
        # With a composite's ops in its place, the runtime counts other ops than the file has.
        if (counts := delegation.counts) and sum(counts) == len(ops) and counts[0] != found:
            findings.model["gpu_ops"] = counts[0]
            doubt = f"its log counts {counts[0]} ops on the GPU, but its reasons point to {found}"
            findings.model["hazards"] = [f"{doubt}, so the place of some ops in `ops` is wrong"]
        return findings

    def validate(self, references: list[Reference]) -> Findings:
        with self._for_parts(self.job.options.timeout_seconds / 3) as target:
            verdict = validate(self._case(references), target, self._runner, placements=self._placements)
        accuracy = [
            cast(AccuracyRow, {**row.pop("place"), **row, "reference": verdict.reference})
            for row in map(asdict, verdict.comparisons)
        ]
        columns = ModelRow(
            status=verdict.status,
            message=verdict.message,
            reference=verdict.reference,
            hazards=verdict.hazards,
        )
        return Findings(columns, accuracy=accuracy)

    def warm_up(self) -> Load:
        """Runs it twice, since a driver may compile during the first run."""
        self._inputs = make_inputs(self._plan, self.job.options.seed, self.job.entry.inputs)
        first, second = (_timed(lambda: self._runner.run(self._inputs))[1] for _ in range(2))
        front_end_ms = self._parse_ms + self._prepare_ms if isinstance(self.target, Compiler) else 0
        return Load(front_end_ms, self._load_ms, first, second)

    def reference_key(self) -> list[tuple[int, int]]:
        """The ops that compute in float for this plan's references. Plans that agree in them share those."""
        on_device = with_callees(self._plan.model, self._plan.subgraph, self._plan.device_ops)
        return [(graph.index, op.index) for graph, op in on_device if has_dynamic_range_weights(graph, op)]

    def run_ordinary_steps(self, kernel_set: str | None) -> tuple[Steps, Steps]:
        """The validation's inputs, and the outputs for them: the target's, or else that CPU kernel set's."""
        steps = ordinary(validation_steps(self._plan, self.job.options.seed, self.job.entry.inputs))
        runner = LiteRtCpu(kernel_set).load(self._plan) if kernel_set else self._runner
        return steps, [runner.run(inputs) for inputs in steps]

    def take_turn(self, seconds: float) -> list[float]:
        return take_turn(lambda: self._runner.run(self._inputs), seconds)

    @contextlib.contextmanager
    def _for_parts(self, seconds: float) -> Iterator[Target]:
        """The target to try parts of the model on. Another runtime may die of any of them."""
        with MemoryCap(self.job.options.memory_limit_bytes), Isolated(self.target, seconds) as isolated:
            yield self.target if isinstance(self.target, Compiler) else isolated

    def _planned(self) -> list[OpPlacement]:
        """Until a runtime has loaded the model, none of it is on the GPU."""
        return not_loaded(self._plan, [()] * len(self._plan.ops))

    def _describe_coverage(self, placements: Sequence[OpPlacement]) -> Findings:
        coverage = Coverage.of(placements)
        ops: list[OpRow] = [
            {
                "op_index": op.index,
                "op": op.op,
                "op_version": op.version,
                "is_custom": op.is_custom,
                "on_gpu": op.on_gpu,
                "partition": op.partition,
                "reasons": op.reasons,
                "hazards": op.hazards,
            }
            for op in placements
        ]
        plan = self._plan.describe()
        if not isinstance(self.target, Compiler):
            on_gpu = [op.index for op in placements if op.on_gpu]
            plan = {**asdict(coverage), "input_shapes": plan["input_shapes"], "ops_on_gpu": on_gpu}
        counts = ModelRow(
            total_ops=coverage.total_ops, gpu_ops=coverage.gpu_ops, partitions=coverage.partitions
        )
        return Findings(counts, ops=ops, artifact=("plan_path", ".json", json.dumps(plan, indent=1)))

    def _case(self, references: list[Reference]) -> Case:
        entry = self.job.entry
        steps = validation_steps(self._plan, self.job.options.seed, entry.inputs)
        return Case(self._plan, steps, references, entry.tolerances)


class CompilerStages(Stages):
    """Adds those that only our engine has."""

    _runner: Executable
    target: OpenCl

    def _planned(self) -> list[OpPlacement]:
        return self._plan.ops

    @cached_property
    def _transformed(self) -> Transformed:
        return transform(self._plan)

    def transform(self) -> Findings:
        passes: list[PassRow] = [
            {
                "partition": partition,
                "pass_index": index,
                "pass_name": report.name,
                "rewrites": report.rewrites,
                "nodes_before": report.nodes_before,
                "nodes_after": report.nodes_after,
                "duration_ms": report.seconds * 1e3,
            }
            for index, (partition, report) in enumerate(self._transformed.passes)
        ]
        return Findings(passes=passes, artifact=("graph_path", ".txt", self._transformed.describe()))

    def compile(self) -> Findings:
        """Builds the default kernels, also in a job that tunes."""
        transformed = self._transformed
        self._runner, cold_ms = _timed(lambda: self.target.tuned(None).build(transformed))
        return replace(self._describe_program(), latency={"cold_compile_ms": cold_ms})

    def tune(self, shared: Path) -> Findings:
        """Searches in the user's records, and pins what they then hold for the job's later builds."""
        del self._runner
        self.target.tuned(self.job.tune_seconds, shared).build(self._transformed)
        self.target = cast(OpenCl, self.job.pinned_target)
        with contextlib.suppress(OSError):  # A record that is missing stands for the default kernel.
            shutil.copytree(shared, str(self.target.options.tuning_folder))
        self._runner = self.target.build(self._transformed)
        findings = self._describe_program()
        findings.model["tuned_kernels"] = self._runner.info.tuned_kernels
        return findings

    def profile(self, roofline: Roofline | None) -> list[KernelRow]:
        return [
            {
                "partition": kernel.partition,
                "launch_index": kernel.index,
                "kernel": kernel.name,
                "kind": kernel.kind,
                "op_indices": kernel.source_ops,
                "global_size": kernel.global_size,
                "local_size": kernel.local_size,
                "flop_count": kernel.flops,
                "moved_bytes": kernel.bytes_moved,
                "duration_ms": kernel.seconds * 1e3,
                "gflop_per_s": rates.gflop_per_s,
                "gb_per_s": rates.gb_per_s,
                "roofline_share": rates.roofline_share,
            }
            for kernel in self._runner.profile_kernels(self._inputs, _PROFILE_REPEATS)
            for rates in [kernel_rates(kernel, roofline) if roofline else KernelRates(None, None, None)]
        ]

    def _describe_program(self) -> Findings:
        info = self._runner.info
        columns: ModelRow = {
            "launches": info.launches,
            "unique_kernels": info.unique_kernels,
            "activation_bytes": info.activation_bytes,
            "constant_bytes": info.constant_bytes,
            "arithmetic": info.arithmetic,
        }
        return Findings(columns, artifact=("source_path", ".cl", self._runner.source))


class CachedStages(CompilerStages):
    """Loads as `compile_model` does: from the file, by way of the cache of models."""

    def parse(self, sha256: str | None = None) -> Findings:
        """Loads first, so that nothing which the other stages need is at hand yet."""
        self._runner, self._load_ms = _timed(self._load_from_file)
        findings = super().parse(sha256)
        self._parse_ms = self._prepare_ms = 0
        return findings

    def load(self) -> Delegation:
        return self._runner.delegation

    def _load_from_file(self) -> Executable:
        entry = self.job.bound_entry
        content, _ = open_model(entry.path, entry.limits)
        return load_cached(self.target, content, entry.limits, entry.options, entry.make_plan)


def stages_for(job: Job, target: Target) -> Stages:
    return (CompilerStages if isinstance(target, OpenCl) else Stages)(job, target)


def start_worker(stages: Kind, cache: Path | None, more_seconds: float = 0) -> Worker[Kind]:
    """Gives a worker whose compiled programs go to that folder, or else to the user's own caches."""
    threads = threads_beside(stages.job.target.device)
    environment = {"LP_NUM_THREADS": str(threads)}  # For Mesa's software adapter.
    if cache:
        cache.mkdir(exist_ok=True)
        environment |= caches_in(cache)
    return Worker(stages, stages.job.options.timeout_seconds + more_seconds, environment)


def _timed(work: Callable[[], Value]) -> tuple[Value, float]:
    started = perf_counter()
    return work(), (perf_counter() - started) * 1e3
