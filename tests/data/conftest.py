import itertools

import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from quant_pipeline.data.dataset import build_dataset, load_tokens
from quant_pipeline.schema.request import Options
from tests.tiny_models import build_tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its tokenizer adds a start token, as Llama's does, and so does its chat template."""
    folder = build_tiny_model("llama", tmp_path_factory.mktemp("model"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.fixture
def build(model, tmp_path):
    """Build a data set, and return its outcome and its parts as lists of ids."""
    numbers = itertools.count()

    def build(*sources, model=model, samples=4, length=32, **options):
        out = tmp_path / f"dataset-{next(numbers)}"
        calibration = [str(source) for source in sources]
        request = Options(calibration=calibration, samples=samples, length=length, **options)
        outcome = build_dataset(request, model, out, "cpu")
        names = ("calibration", "search", "held_out")
        return outcome, {name: load_tokens(out, name).tolist() for name in names}

    return build
