"""The rows of the result tables, from which their Arrow schemas and docs/reference/tables.md derive.

Within a format version no column changes its type or meaning. A row lacks the columns that are not known
yet or were not asked for, and one that was stored before a column existed has None there.
"""

import secrets
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Annotated, NamedTuple, TypedDict

from tflgpu_core.options import LITERT_GPU, LITERT_PROFILE, OPENCL

BASELINE_ROLE = "baseline"  # In `accuracy`: against the float original, and no part of a verdict.


class Key(NamedTuple):
    """What tells the results of one run apart. Every table but `runs` has these columns.

    A finding about a whole run or device leaves the other parts empty.
    """

    model: Annotated[str, "The zoo's name for the model, by default the file's stem"] = ""
    signature: Annotated[str, "The signature that ran; empty for subgraph 0"] = ""
    profile: Annotated[str, "The set of support rules; `litert` on `litert-gpu`"] = ""
    precision: Annotated[str, "`fp32` or `fp16`"] = ""
    device: Annotated[str, "The name of the OpenCL device, or of the adapter"] = ""
    schedule: Annotated[str, "The kernels' schedule, `cpu` or `gpu`; empty on `litert-gpu`"] = ""
    target: Annotated[
        str, "`opencl` or `litert-gpu`; null in rows from before it existed, which are `opencl`"
    ] = ""

    @classmethod
    def of(cls, row: Mapping[str, object]) -> "Key":
        return cls(*(str(row.get(name) or "") for name in cls._fields))

    @property
    def name(self) -> str:
        return f"{self.model} [{self.signature}]" if self.signature else self.model

    @property
    def label(self) -> str:
        return f"{self.name} ({self.setup}, {self.precision})"

    @property
    def setup(self) -> str:
        return setup_of(self.profile)


def varying_parts(keys: Collection[Key], parts: Sequence[str]) -> list[str]:
    """Those in which two keys of one target differ."""
    targets = len({key.target for key in keys})
    return [part for part in parts if len({(key.target, getattr(key, part)) for key in keys}) > targets]


def setup_of(profile: str) -> str:
    """Names the target, and the profile if the target has several."""
    return LITERT_GPU if profile == LITERT_PROFILE else f"{OPENCL}, {profile}"


RUN_ID = r"\d{8}T\d{6}Z-[0-9a-f]{6}"  # The pattern of `new_run_id`.


def new_run_id(started_at: datetime) -> str:
    return f"{started_at:%Y%m%dT%H%M%SZ}-{secrets.token_hex(3)}"


class Row(TypedDict, total=False):
    run_id: Annotated[str, "The run: its UTC start time and a random suffix"]


class RunRow(Row, total=False):
    """One row per run."""

    series: Annotated[str, "Groups comparable runs: the zoo's name, or else derived from paths and options"]
    format_version: Annotated[int, "The version of these tables"]
    started_at: Annotated[datetime, "When the run began"]
    finished_at: Annotated[datetime | None, "When its last model ended; null until then"]
    complete: Annotated[bool, "Whether every planned model has its final row"]
    planned_models: Annotated[int, "How many rows of `models` the run set out to write"]
    failed_models: Annotated[int | None, "How many of them fail the run; null until it is complete"]
    seed: Annotated[int, "The seed of the inputs"]
    config_json: Annotated[str, "The paths and options, as a JSON object"]
    device: Annotated[
        str, "The name of the OpenCL device or, without one, of the adapter; of the first of several"
    ]
    device_kind: Annotated[str, "`gpu`, `cpu` or `other`; a software adapter is `cpu`"]
    device_vendor: Annotated[str, "The device's vendor"]
    device_compute_units: Annotated[int, "Its compute units; on a CPU, its threads"]
    opencl_platform: Annotated[str, "The OpenCL platform's name"]
    opencl_version: Annotated[str, "The OpenCL version that the device reports"]
    driver_version: Annotated[str, "The driver's version"]
    host: Annotated[str, "The machine's name"]
    os: Annotated[str, "Its operating system"]
    cpu: Annotated[str, "Its processor"]
    cpu_cores: Annotated[int, "The cores that the run could use"]
    python_version: Annotated[str, "Python's version"]
    tflgpu_version: Annotated[str, "tflgpu's version"]
    library_versions_json: Annotated[str, "Versions by package name, as a JSON object"]
    prefect_flow_run_id: Annotated[str, "The same run in Prefect"]
    reference_package: Annotated[str, "`litert` or `tflite-runtime`: the references and the CPU's latency"]
    peer: Annotated[str | None, "One more target, whose failures do not fail the run"]
    adapter: Annotated[str | None, "The adapter that `litert-gpu` ran on; null if it had none"]
    targets: Annotated[Sequence[str], "The targets whose verdicts decide the run"]
    tune_budget_seconds: Annotated[
        float | None, "The tuner's budget per model; null if the run was not tuned"
    ]
    peak_gflop_per_s: Annotated[
        float | None, "The device's measured fp32 peak; null if nothing was benchmarked"
    ]
    peak_gb_per_s: Annotated[float | None, "Its measured memory bandwidth, likewise"]
    ad_hoc: Annotated[
        bool | None, "Whether the run was over anything but one whole zoo file; null in older runs"
    ]
    code_sha256: Annotated[str, "A hash of tflgpu's own source files"]
    next_due_at: Annotated[datetime | None, "When the zoo file's `[schedule]` next fires after `started_at`"]


class ModelRow(Row, total=False):
    """One row per key: the verdict, the coverage and the stages."""

    status: Annotated[str, "How it ended; see the statuses above"]
    stage: Annotated[str, "The last stage that began"]
    message: Annotated[str, "The cause or, for `passed`, the largest error; one line"]
    total_ops: Annotated[int | None, "Ops in the file's subgraph; null if it could not be parsed"]
    gpu_ops: Annotated[int | None, "Those that the target runs on the GPU, or that `opencl` folded away"]
    partitions: Annotated[int | None, "Groups of ops that run on the device without a return to the CPU"]
    path: Annotated[str, "The file that was read"]
    sha256: Annotated[str | None, "The file's hash; null if it could not be read"]
    file_bytes: Annotated[int | None, "The file's size"]
    input_shapes: Annotated[
        Sequence[Sequence[int]] | None, "The shapes that the inputs were bound to, in file order"
    ]
    reference: Annotated[
        str,
        "The CPU kernel set, after `tflite-runtime:` if it is that package's, then any of "
        "`+gru_in_builtins`, `+mediapipe_in_builtins`, `+dequantized_weights`, `+exact` and `+op_by_op`",
    ]
    launches: Annotated[int, "Kernel launches per inference"]
    unique_kernels: Annotated[int, "Distinct kernels in the program"]
    activation_bytes: Annotated[int, "Device memory for activations"]
    constant_bytes: Annotated[int, "Device memory for weights"]
    plan_path: Annotated[str | None, "The partition plan (JSON), relative to the results folder"]
    graph_path: Annotated[str | None, "The transformed graph (text), likewise"]
    source_path: Annotated[str | None, "The OpenCL source, likewise"]
    parse_outcome: Annotated[str | None, "The status that the parse stage ended with; null if it did not run"]
    parse_seconds: Annotated[float, "Its wall time, without waiting for its turn"]
    reference_outcome: Annotated[
        str | None, "The status that the reference stage ended with; null if it did not run"
    ]
    reference_seconds: Annotated[float, "Its wall time, without waiting for its turn"]
    transform_outcome: Annotated[
        str | None, "The status that the transform stage ended with; null if it did not run"
    ]
    transform_seconds: Annotated[float, "Its wall time, without waiting for its turn"]
    compile_outcome: Annotated[
        str | None, "The status that the compile stage ended with; null if it did not run"
    ]
    compile_seconds: Annotated[float, "Its wall time, without waiting for its turn"]
    tune_outcome: Annotated[str | None, "The status that the tune stage ended with; null if it did not run"]
    tune_seconds: Annotated[float, "Its wall time, without waiting for its turn"]
    validate_outcome: Annotated[
        str | None, "The status that the validate stage ended with; null if it did not run"
    ]
    validate_seconds: Annotated[float, "Its wall time, without waiting for its turn"]
    benchmark_outcome: Annotated[
        str | None, "The status that the benchmark stage ended with; null if it did not run"
    ]
    benchmark_seconds: Annotated[float, "Its wall time, without waiting for its turn"]
    arithmetic: Annotated[
        str, "`fp32` or `fp16`: what the kernels compute in; `precision` is what they store"
    ]
    tuned_kernels: Annotated[
        int | None, "Distinct kernels that the tuner replaced; null if the model was not tuned"
    ]
    first_bad_op_index: Annotated[int | None, "The op that the diagnosis names, as in `ops`"]
    first_bad_op: Annotated[str | None, "That op's name"]
    diagnosis_cause: Annotated[str | None, "The kind of fault; null if no diagnosis finished"]
    diagnosis_message: Annotated[str | None, "What the diagnosis found, or why it did not finish"]
    diagnosis_path: Annotated[str | None, "The folder of its files, relative to the results folder"]
    reproducer_path: Annotated[str | None, "A small model that fails the same way, likewise"]
    tags: Annotated[Sequence[str], "The zoo's tags for the model"]
    expected_status: Annotated[str | None, "The status that the zoo expects, if it names one"]
    host: Annotated[str, "The machine that ran it"]
    device_kind: Annotated[str, "As in `runs`, for this row's device"]
    driver_version: Annotated[str, "Likewise"]
    fingerprint: Annotated[str, "A hash of the model, its options, the code and the device"]
    carried_from: Annotated[str | None, "If it was skipped as unchanged, the run whose rows it repeats"]
    pending: Annotated[
        str | None, "What is still to do for it, `check` or `benchmark`; null once it is final"
    ]
    cpu_kernel_sets: Annotated[Sequence[str], "The CPU kernel sets that ran it, the fastest first"]
    hazards: Annotated[
        Sequence[str] | None, "What did no harm on these inputs but may on others; null if not validated"
    ]
    bound_dimensions: Annotated[
        str | None, "The sizes that open dimensions were given, in words; null if it has none"
    ]
    peak_memory_bytes: Annotated[
        int | None, "The most resident memory that one of its workers held, mapped files included"
    ]
    advisory: Annotated[bool, "Whether the target is the run's peer, so that the row cannot fail the run"]
    require_gpu: Annotated[bool, "Whether any op on the CPU fails the run"]
    litert_prediction: Annotated[
        str | None, "What the profile `litert` expects to go wrong on `litert-gpu`; empty for nothing"
    ]
    baseline_path: Annotated[
        str | None, "The float original that the zoo names as `baseline`; null without one"
    ]
    baseline_sha256: Annotated[str | None, "That file's hash; null if it could not be had"]
    baseline_status: Annotated[
        str | None, "`compared`, `skipped`, or the status of what went wrong; it never fails the run"
    ]
    baseline_message: Annotated[str | None, "The figures below in words, or why there are none; one line"]
    baseline_output: Annotated[str | None, "The output that is furthest from the original's, labels aside"]
    baseline_relative_l2: Annotated[float | None, "Its relative L2 error, at its worst step"]
    baseline_cosine: Annotated[float | None, "Its cosine at that step"]
    baseline_top1_agreement: Annotated[
        float | None, "The lowest top-1 agreement of an output with the original's, as a mean over the steps"
    ]


class OpRow(Row, total=False):
    """One row per op of the file: where it runs, and why."""

    op_index: Annotated[int, "The op's position in its subgraph"]
    op: Annotated[str, "The builtin's or the custom op's name"]
    op_version: Annotated[int, "The op's version"]
    is_custom: Annotated[bool, "Whether it is a custom op"]
    on_gpu: Annotated[bool, "Whether the target runs it on the GPU, or `opencl` folded it away"]
    partition: Annotated[int | None, "Its partition; null if it is in none"]
    reasons: Annotated[Sequence[str], "Every reason that keeps it off the device"]
    hazards: Annotated[
        Sequence[str], "Known faults that it would meet, in the profiles `classic` and `litert`"
    ]


class PassRow(Row, total=False):
    """One row per graph pass and partition."""

    partition: Annotated[int, "The partition that it ran on"]
    pass_index: Annotated[int, "Its position among all the passes that ran on the model"]
    pass_name: Annotated[str, "The pass"]
    rewrites: Annotated[int, "How many rewrites it made"]
    nodes_before: Annotated[int, "Nodes in the graph before it"]
    nodes_after: Annotated[int, "Nodes after it"]
    duration_ms: Annotated[float, "How long it took"]


class AccuracyRow(Row, total=False):
    """One row per compared tensor or part, and step. Errors and norms are in the tensor's own units."""

    output_index: Annotated[int | None, "The output's position among the model's outputs; otherwise null"]
    op_index: Annotated[
        int | None, "The op's position in `subgraph`; for a kernel, its last op's; otherwise null"
    ]
    tensor: Annotated[str, "The compared tensor's name"]
    role: Annotated[str, "Why it was compared; see the roles above"]
    reference: Annotated[str, "As in `models`"]
    elements: Annotated[int, "The size of the tensor, or of its `part`"]
    error_l2: Annotated[float, "The L2 norm of the difference"]
    reference_l2: Annotated[float, "The L2 norm of the reference"]
    relative_l2: Annotated[float, "The first over the second"]
    max_abs_error: Annotated[float, "The largest difference in one element"]
    allowed_l2: Annotated[float, "The largest `error_l2` that passes"]
    cpu_disagreement_l2: Annotated[float, "How far the CPU's own results are apart"]
    nearly_constant: Annotated[bool, "Whether the reference varies too little to reveal a fault"]
    passed: Annotated[bool, "Whether the tensor agrees"]
    fault: Annotated[str, "What is wrong with it; empty if it passed"]
    subgraph: Annotated[int | None, "The subgraph that the tensor and the op are in"]
    step: Annotated[int, "Which of the runs in a row, from 0; the last may be a larger draw"]
    after_reset: Annotated[bool, "Whether this is the first step once more, after `reset()`"]
    iteration: Annotated[int | None, "The iteration of the innermost loop, from 0; null outside loops"]
    mean_abs_error: Annotated[float, "The mean difference of an element"]
    max_error_steps: Annotated[
        float | None, "`max_abs_error` in quantisation steps; null if it is not quantised"
    ]
    cosine: Annotated[
        float | None, "The cosine of the angle to the reference; null for labels or a zero norm"
    ]
    top1_agreement: Annotated[
        float | None, "For rows of class scores: the share whose best class is the CPU's"
    ]
    top5_agreement: Annotated[
        float | None, "The share of our five best classes that are among the CPU's five"
    ]
    nan_count: Annotated[int, "NaNs in our result"]
    inf_count: Annotated[int, "Infinities in our result"]
    reference_nan_count: Annotated[int, "NaNs in the reference"]
    reference_inf_count: Annotated[int, "Infinities in the reference"]
    part: Annotated[str | None, "Which elements of the tensor were compared; null for all of them"]


class LatencyRow(Row, total=False):
    """One row per benchmarked model, with the CPU's times beside the target's."""

    cold_compile_ms: Annotated[float, "Building or loading the model, with an empty driver cache"]
    warm_load_ms: Annotated[float, "The same in a new process, from the driver's cache"]
    first_run_ms: Annotated[float, "The first inference after that load"]
    median_ms: Annotated[float, "Median time of the target's inference in the steady state, copies included"]
    p90_ms: Annotated[float, "The 90th percentile"]
    min_ms: Annotated[float, "The fastest run"]
    iqr_ms: Annotated[float, "The spread, as the interquartile range"]
    timed_runs: Annotated[int, "How many runs were timed"]
    cpu_kernel_set: Annotated[str, "`xnnpack`, or the next best that runs; prefixed as `models.reference` is"]
    cpu_threads: Annotated[int, "LiteRT's threads: a CPU device's compute units, or else every usable core"]
    cpu_median_ms: Annotated[float, "Median time of LiteRT's inference in the steady state, copies included"]
    cpu_p90_ms: Annotated[float, "The 90th percentile"]
    cpu_min_ms: Annotated[float, "The fastest run"]
    cpu_iqr_ms: Annotated[float, "The spread, as the interquartile range"]
    cpu_timed_runs: Annotated[int, "How many runs were timed"]
    median_over_cpu: Annotated[float, "`median_ms / cpu_median_ms`; below 1, the target is faster"]
    measurements: Annotated[int, "How often it was benchmarked; above 1 if it looked slower than of late"]
    peak_gflop_per_s: Annotated[float | None, "As in `runs`, for this row's device"]
    peak_gb_per_s: Annotated[float | None, "Likewise"]
    device_kind: Annotated[str, "As in `models`. With `cpu`, the times say nothing of a GPU's speed"]
    core_share: Annotated[
        float | None, "If it looked slower each time: the most of one core that other programs then left"
    ]


class KernelRow(Row, total=False):
    """One row per kernel launch of a benchmarked model."""

    partition: Annotated[int, "The launch's partition"]
    launch_index: Annotated[int, "Its position in the partition's launch order"]
    kernel: Annotated[str, "The kernel's name in the OpenCL source"]
    kind: Annotated[str, "The kind of kernel"]
    op_indices: Annotated[Sequence[int], "The ops that it computes, as in `ops.op_index`"]
    global_size: Annotated[Sequence[int], "The global work size"]
    local_size: Annotated[Sequence[int], "The local work size"]
    flop_count: Annotated[int, "Floating-point operations per launch"]
    moved_bytes: Annotated[int, "Bytes read and written per launch"]
    duration_ms: Annotated[float, "The time of one launch"]
    gflop_per_s: Annotated[float | None, "`flop_count` over that time; null without a time or a roofline"]
    gb_per_s: Annotated[float | None, "`moved_bytes` over that time, likewise"]
    roofline_share: Annotated[
        float | None, "The least time that the run's two peaks allow, over `duration_ms`"
    ]


class ConversionRow(Row, total=False):
    """One row per converted model and precision. `device` is the adapter, or empty without one."""

    status: Annotated[str, "How it ended; see the statuses of conversions above"]
    message: Annotated[str, "What was proved, or why there is no file; one line"]
    path: Annotated[str, "The original file"]
    sha256: Annotated[str | None, "Its hash; null if it could not be read"]
    converted_path: Annotated[
        str | None, "The new file or its bundle, relative to the folder; null without one"
    ]
    converted_sha256: Annotated[str | None, "That file's hash"]
    state_path: Annotated[
        str | None, "The initial values of its state (`.npz`), likewise; null without state"
    ]
    before_file_bytes: Annotated[int | None, "The size of the original; null if the converter gave no answer"]
    before_total_ops: Annotated[int | None, "Its ops, over all signatures"]
    before_gpu_ops: Annotated[int | None, "Those on the GPU"]
    before_measured: Annotated[
        bool | None, "Whether the accelerator gave these figures; if not, the profile predicts them"
    ]
    before_outcome: Annotated[
        str | None, "How it does on the GPU: `right`, `wrong`, `will not load` or `not run`"
    ]
    before_error: Annotated[
        float | None, "The largest relative L2 error of an output there, against the original on the CPU"
    ]
    after_file_bytes: Annotated[int | None, "The size of the new model, also of one that failed its proof"]
    after_total_ops: Annotated[int | None, "Its ops, over all signatures"]
    after_gpu_ops: Annotated[int | None, "Those on the GPU"]
    after_measured: Annotated[
        bool | None, "Whether the accelerator gave these figures; if not, the profile predicts them"
    ]
    after_outcome: Annotated[
        str | None, "How it does on the GPU: `right`, `wrong`, `will not load` or `not run`"
    ]
    after_error: Annotated[
        float | None, "The largest relative L2 error of an output there, against the original on the CPU"
    ]
    changes: Annotated[Sequence[str] | None, "What was changed, and why"]
    remaining: Annotated[Sequence[str] | None, "Each op that stays on the CPU, with its reason and advice"]
    notes: Annotated[
        Sequence[str] | None, "What else a user must know, such as the dimensions that were fixed"
    ]
    proof_steps: Annotated[int | None, "The runs in a row that the proof took"]
    cpu_error: Annotated[float | None, "As `after_error`, for the new model on the CPU"]
    adapter: Annotated[
        str | None, "The adapter of the measured figures; null if the accelerator was not used"
    ]
    convert_seconds: Annotated[float, "The wall time, without waiting for its turn"]
    host: Annotated[str, "The machine that converted it"]
    fingerprint: Annotated[str, "As in `models`; empty in the rows of `tflgpu convert`"]
    carried_from: Annotated[str | None, "As in `models`"]


TABLES: dict[type[Row], str] = {
    RunRow: "runs",
    ModelRow: "models",
    OpRow: "ops",
    PassRow: "passes",
    AccuracyRow: "accuracy",
    LatencyRow: "latency",
    KernelRow: "kernels",
    ConversionRow: "conversions",
}
