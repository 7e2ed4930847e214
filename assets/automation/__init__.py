"""What runs without anyone asking. All of it is on by default, and idle without a watch list."""

from quant_pipeline.assets.automation.dead_runs import dead_runs
from quant_pipeline.assets.automation.new_releases import new_releases
from quant_pipeline.assets.automation.nightly import nightly
from quant_pipeline.assets.automation.webhook import webhook

SENSORS = [new_releases, webhook, dead_runs]
SCHEDULES = [nightly]
