"""The body of every flow: fans a run's jobs out, and sees the run to its end."""

from contextlib import closing, suppress
from datetime import UTC, datetime

from prefect import State, flow, get_run_logger
from prefect.exceptions import FailedRun
from prefect.runtime import flow_run
from prefect.states import Completed, Failed

from tflgpu_flows.addresses import explain
from tflgpu_flows.paths import scratch_folder
from tflgpu_flows.pipeline import unpublished
from tflgpu_flows.pipeline.carry import carry_forward, last_complete_run
from tflgpu_flows.pipeline.conversion.stage import carry_conversions, remaining_conversions
from tflgpu_flows.pipeline.job import Job
from tflgpu_flows.pipeline.outcome import Outcome, judge_run, publish, summarise_in_prefect, webhook_of
from tflgpu_flows.pipeline.ownership import owning
from tflgpu_flows.pipeline.record import Result
from tflgpu_flows.pipeline.resume import remaining_work
from tflgpu_flows.pipeline.run import Run
from tflgpu_flows.progress import announce, relaying, show_count
from tflgpu_flows.results.rows import Key, ModelRow, RunRow
from tflgpu_flows.results.statuses import fails

RUN_FLOW = "tflgpu-run"


class _FlowBody:
    """Executes a run. Prefect pickles the flow for Dask's workers, so a pickle omits the run's secrets."""

    end: Outcome | Exception

    def __init__(self, run: Run, stopped: RunRow | None) -> None:
        self._run, self._stopped = run, stopped

    def __getstate__(self) -> dict[str, object]:
        return {}

    def __call__(self) -> State[None]:
        try:
            self.end = execute_run(self._run, self._stopped)
        except Exception as error:  # Prefect would store its words as they are.
            self.end = error
            return Failed(message=explain(error))
        return final_state(self.end)


def run_flow(run: Run, stopped: RunRow | None) -> Outcome:
    """A flow run in this process. `stopped` is the run's row in `runs`, if it is being resumed."""
    body = _FlowBody(run, stopped)

    @flow(name=RUN_FLOW, flow_run_name=run.id, persist_result=False)
    def run_zoo() -> State[None]:
        return body()

    with suppress(FailedRun):
        run_zoo()
    if isinstance(body.end, Exception):
        raise body.end
    return body.end


def final_state(outcome: Outcome) -> State[None]:
    return Failed(message=outcome.finding) if outcome.finding else Completed(message=outcome.counts)


def execute_run(run: Run, stopped: RunRow | None = None) -> Outcome:
    store = run.store
    with owning(store, run.id):
        unpublished.mark(store, run.id, has_webhook=bool(webhook_of(run.config)))
        with relaying(get_run_logger().info):
            _complete(run, stopped)
        outcome = judge_run(store, run.id, run.config)
        summarise_in_prefect(outcome, store, publish(outcome, store, run.config))
    return outcome


def _complete(run: Run, stopped: RunRow | None) -> None:
    store = run.store
    if stopped and stopped["finished_at"]:  # It was stopped during its compaction.
        row = stopped
    else:
        row = (stopped or RunRow()) | run.row() | {"prefect_flow_run_id": flow_run.id}
        _do_jobs(run, row, resumed=stopped is not None)
        if run.config.convert:
            _do_conversions(run, resumed=stopped is not None)
        store.write("runs", run.id, [row := row | {"finished_at": datetime.now(UTC)}])
    store.compact(run.id)
    verdicts = store.rows(ModelRow, runs=[run.id])
    store.write("runs", run.id, [row | {"complete": True, "failed_models": sum(map(fails, verdicts))}])


def _do_jobs(run: Run, row: RunRow, resumed: bool) -> None:
    store = run.store
    with scratch_folder() as scratch:
        jobs = list(run.jobs(scratch))
        row["planned_models"] = total = len(jobs)
        store.write("runs", run.id, [row])
        left = remaining_work(store, run.id, jobs) if resumed else list[Job | Result](jobs)
        if resumed:
            announce(f"Resuming run {run.id}: {len(left)} of {total} are left")
        if run.config.changed_only:
            whole = [each for each in left if isinstance(each, Job)]
            carried = carry_forward(run, whole, f"{run.id}-{total:06}")
            left = [each for each in left if isinstance(each, Result) or each.number not in carried]
            announce(f"{len(carried)} of {total} are unchanged")
        show_count(total - len(left), total)
        with closing(run.executor.work(run, left)) as results:
            for done, result in enumerate(results, total - len(left) + 1):
                show_count(done, total)
                if row.get("peak_gb_per_s") is None and result.job.key.device == row["device"]:
                    row["peak_gflop_per_s"] = result.latency.get("peak_gflop_per_s")
                    row["peak_gb_per_s"] = result.latency.get("peak_gb_per_s")


def _do_conversions(run: Run, resumed: bool) -> None:
    left = list(run.conversion_jobs())
    total = len(left)
    if resumed:
        left = remaining_conversions(run.store, run.id, left)
    if run.config.changed_only and (source := last_complete_run(run)):
        left = carry_conversions(run.store, source, left)
    announce(f"Converting {len(left)}" + f" of {total}" * (len(left) < total))
    show_count(total - len(left), total)
    with closing(run.executor.convert(run, left)) as rows:
        for done, row in enumerate(rows, total - len(left) + 1):
            key = Key.of(row)
            announce(f"Conversion of {key.name} ({key.precision}): {row['status']}")
            show_count(done, total)
