"""A worker's settings. dagster-celery imports this module by name, and ignores `--config`."""

import os

broker_url = os.environ["CELERY_BROKER_URL"]
result_backend = os.environ["CELERY_RESULT_BACKEND"]

# One run at a time, each in a fresh process, which gives all of its GPU memory back.
worker_concurrency = 1
worker_max_tasks_per_child = 1
# A run that a busy worker had reserved would wait for hours while other workers idle.
worker_prefetch_multiplier = 1
worker_disable_prefetch = True
# Dagster fails a run whose task Celery has forgotten, which by default takes a day.
result_expires = 30 * 86400
