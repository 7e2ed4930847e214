"""The resource that resolves and fetches source models."""

from pathlib import Path

import dagster as dg

from quant_pipeline.hub import fetch
from quant_pipeline.hub.fetch import ModelRef


class HubResource(dg.ConfigurableResource):
    """Finds models on the hub, in folders and on S3.

    HF_TOKEN, HF_ENDPOINT and the AWS variables come from the environment and never from config,
    which Dagster would store and show.
    """

    def resolve(self, text: str) -> ModelRef:
        return fetch.resolve_model(text)

    def content_digest(self, ref: ModelRef) -> str:
        return fetch.content_digest(ref)

    def fetch_config(self, ref: ModelRef) -> Path:
        return fetch.fetch_config(ref)

    def fetch_model(self, ref: ModelRef) -> Path:
        return fetch.fetch_model(ref)
