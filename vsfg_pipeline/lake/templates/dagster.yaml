# Dagster's own settings, for `vsfg run`, `vsfg ui` and `dagster dev`. Paths are relative to this file.
telemetry:
  enabled: false
nux:
  enabled: false
storage:
  custom:
    module: vsfg_pipeline.defs.storage
    class: SqliteStorage
    config:
      base_dir: data_lake/dagster
local_artifact_storage:
  module: dagster.core.storage.root
  class: LocalArtifactStorage
  config:
    base_dir: data_lake/dagster
compute_logs:
  module: dagster.core.storage.local_compute_log_manager
  class: LocalComputeLogManager
  config:
    base_dir: data_lake/dagster/logs
# Each run uses every core. The limit is two, so that a training run does not block new batches.
concurrency:
  runs:
    max_concurrent_runs: 2
run_queue:
  dequeue_interval_seconds: 1
retention:
  sensor:
    purge_after_days:
      skipped: 1
      success: 30
      failure: 30
  schedule:
    purge_after_days: 30
python_logs:
  python_log_level: INFO
