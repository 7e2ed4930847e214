# The Dagster instance. `dagster dev` reads this file in the checkout, and the first
# `quant-pipeline` command copies it to QUANT_PIPELINE_HOME/dagster, where you can edit it.

concurrency:
  pools:
    # How many steps of the "gpu" pool run at once. Raise it to the number of GPUs.
    default_limit: 1
    # Unlike "run", this also holds back runs that were started from the command line.
    granularity: op

run_monitoring:
  enabled: true
  # Runs start slowly while a calibration takes every core.
  start_timeout_seconds: 900
  free_slots_after_run_end_seconds: 60

telemetry:
  enabled: false

nux:
  enabled: false
