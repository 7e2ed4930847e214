# The Dagster instance of a Celery fleet. Every machine has it as
# QUANT_PIPELINE_HOME/dagster/dagster.yaml.

storage:
  postgres:
    postgres_url:
      env: DAGSTER_POSTGRES_URL

run_launcher:
  module: dagster_celery.launcher
  class: CeleryRunLauncher
  config:
    broker:
      env: CELERY_BROKER_URL
    backend:
      env: CELERY_RESULT_BACKEND

# Set both of these to the number of workers.
concurrency:
  runs:
    max_concurrent_runs: 2
  pools:
    default_limit: 2
    granularity: op

run_monitoring:
  enabled: true
  # A run counts as starting for as long as it waits for a worker.
  start_timeout_seconds: 86400
  free_slots_after_run_end_seconds: 60

# The UI can't read a worker's disk, so a step's output goes to the worker's own log.
compute_logs:
  module: dagster._core.storage.noop_compute_log_manager
  class: NoOpComputeLogManager

telemetry:
  enabled: false

nux:
  enabled: false
