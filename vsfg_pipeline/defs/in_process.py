"""Executes build requests as Dagster runs in the current process, so that models are loaded once."""

import uuid
from contextlib import AbstractContextManager
from pathlib import Path
from traceback import format_exception
from typing import Any

import dagster as dg
from ruamel.yaml import YAML

from vsfg_pipeline.defs.history import discard_damaged_history, prune_history
from vsfg_pipeline.defs.location import build_definitions
from vsfg_pipeline.defs.runs import COMMAND_TAG, PIPELINE_JOB, iter_run_requests, list_active_runs, sync_partitions
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.planner.scheduling import BuildRequest
from vsfg_pipeline.utils.errors import VsfgError

_RUN_TAGS = {".dagster/repository": "__repository__@vsfg", COMMAND_TAG: "command line"}
_QUIET_RUN_CONFIG = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
# Capturing stdout and stderr would hide the progress bars.
_NO_OP_COMPUTE_LOGS = {"module": "dagster.core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}


def open_instance(root: Path) -> dg.DagsterInstance:
    """Open the instance that `vsfg ui` and `dagster dev` use for the workspace `root`, from any working directory."""
    settings = _resolve_base_directories(YAML(typ="safe").load(root / "dagster.yaml") or {}, root)
    try:
        return dg.DagsterInstance.local_temp(str(root), overrides=settings | {"compute_logs": _NO_OP_COMPUTE_LOGS})
    except Exception as error:
        if "postgres" not in settings.get("storage", {}):
            raise
        config_error = error.errors[0].message if isinstance(error, dg.DagsterInvalidConfigError) else None
        reason = " ".join(str(config_error or error.__cause__ or error).partition("\n\n")[0].split())
        raise VsfgError(
            f"Dagster cannot use the PostgreSQL storage in {root / 'dagster.yaml'}: {reason}\n"
            "Check that block, that the server is running, and that vsfg's extra `postgres` is installed."
        ) from error


def _resolve_base_directories(settings: dict[str, Any], root: Path) -> dict[str, Any]:
    return {
        key: _resolve_base_directories(value, root)
        if isinstance(value, dict)
        else (str(root / value) if key == "base_dir" else value)
        for key, value in settings.items()
    }


class InProcessLauncher(AbstractContextManager["InProcessLauncher"]):
    def __init__(self, lake: Lake) -> None:
        self._lake = lake
        self._job = build_definitions(lake).resolve_job_def(PIPELINE_JOB.name)
        self._instance: dg.DagsterInstance | None = None
        self.problems: list[str] = []
        """Errors raised by Dagster itself. Errors of build functions are in their failure records."""

    def launch(self, request: BuildRequest) -> list[str]:
        """Execute `request` and return its run ids. Retry once if Dagster's history was corrupt."""
        run_ids: list[str] = []
        try:
            problems = self._launch(request, run_ids)
        except Exception as error:
            if not self._recover_history(format_exception(error)):
                raise
            problems = self._launch(request, run_ids)
        if problems and self._recover_history(problems):
            problems = self._launch(request, run_ids)
        self.problems += problems
        return run_ids

    def _launch(self, request: BuildRequest, run_ids: list[str]) -> list[str]:
        if not self._instance:
            self._instance = open_instance(self._lake.layout.root)
            list_active_runs(self._instance, self._lake)  # Marks runs whose process has died as failed.
        problems, partitions = [], sync_partitions(self._instance, self._lake)
        for run in iter_run_requests(request, partitions, self._lake.settings.schedule.batches_per_run):
            run_ids.append(str(uuid.uuid4()))
            result = self._job.execute_in_process(
                run_config=_QUIET_RUN_CONFIG,
                instance=self._instance,
                asset_selection=run.asset_selection,
                partition_key=run.tags.get("dagster/partition"),
                tags={**run.tags, **_RUN_TAGS},
                raise_on_error=False,
                run_id=run_ids[-1],
            )
            if any(map(_is_interrupt_event, result.all_events)):
                raise KeyboardInterrupt
            problems += [
                f"{event.step_key} failed: {failure.error_display_string}"
                for event in result.get_step_failure_events()
                if not (failure := event.step_failure_data).user_failure_data and not _is_failed_check(failure.error)
            ]
        return problems

    def _recover_history(self, error_lines: list[str]) -> bool:
        self._close()
        return discard_damaged_history(self._lake.layout, "".join(error_lines))

    def __exit__(self, exception_type: object, *_: object) -> None:
        try:
            if self._instance and not exception_type:
                prune_history(self._instance, self._lake, self._lake.settings.keeping.run_days)
        except Exception as error:
            if not self._recover_history(format_exception(error)):
                raise
        finally:
            self._close()

    def _close(self) -> None:
        if self._instance:
            self._instance.dispose()
            self._instance = None


def _is_failed_check(error: Any) -> bool:
    """Failed checks are reported through the journal, not through `InProcessLauncher.problems`."""
    return error is not None and error.cls_name == "DagsterAssetCheckFailedError"


def _is_interrupt_event(event: dg.DagsterEvent) -> bool:
    error = getattr(event.event_specific_data, "error", None)
    return error is not None and error.cls_name in ("DagsterExecutionInterruptedError", "KeyboardInterrupt")
