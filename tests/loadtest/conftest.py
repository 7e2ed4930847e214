from functools import cache

import pytest

from tests.loadtest.exports import make_export
from tests.tiny_models import build_tiny_model


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """`exported(format, ...)` gives a real export of a tiny model, made once."""

    @cache
    def export(format, architecture="llama", dtype="bfloat16", engines="transformers", **options):
        folder = tmp_path_factory.mktemp(format)
        source = build_tiny_model(architecture, folder / "source", dtype)
        return make_export(source, folder, format, engine=engines.split(","), **options)

    return export
