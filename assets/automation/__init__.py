"""The sensors and the schedule. They are on by default, but launch nothing without a watch list."""

from quant_pipeline.assets.automation.dead_runs import dead_runs
from quant_pipeline.assets.automation.new_releases import new_releases
from quant_pipeline.assets.automation.nightly import nightly
from quant_pipeline.assets.automation.trouble import watch_list_trouble
from quant_pipeline.assets.automation.webhook import webhook

SENSORS = [new_releases, watch_list_trouble, webhook, dead_runs]
SCHEDULES = [nightly]
