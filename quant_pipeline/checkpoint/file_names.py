"""The names of the files that loaders open by default, and of licence files.

The names come from transformers 5.23, vLLM 0.35.0 and the sentence-transformers layout that vLLM
reads. A test checks them against the tokenizer classes of the installed transformers.
"""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

CARD = "readme.md"
# sentence-transformers lists the modules that follow the decoder here, and vLLM reads it too.
MODULES = "modules.json"
# Mistral's own config, which some vLLM versions prefer to config.json.
PARAMS = "params.json"
# These files describe the source's weights or an earlier quantization, so they would be wrong in an
# export.
OTHER_CONFIGS = (
    *(PARAMS, "quantize_config.json", "quant_config.json", "quantization_config.json"),
    "hf_quant_config.json",
)
PROCESSORS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
# These settings files may refer to code and other files, and may record local paths.
SETTINGS = (
    *("config.json", "generation_config.json", "tokenizer_config.json"),
    *(*PROCESSORS, "audio_tokenizer_config.json"),
    *(MODULES, "config_sentence_transformers.json", "router_config.json"),
    *(
        f"sentence_{family}_config.json"
        for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlnet")
    ),
    *("sentence_xlm-roberta_config.json", "decision_config.json", "joint_head_config.json"),
)
TOKENIZER = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
    *(
        "vocab.json",
        "vocab.txt",
        "merges.txt",
        "tokenizer.model",
        "tiktoken.model",
    ),
    *("spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("tekken.json", "tokenizer.model.v[0-9]", "tokenizer.model.v[0-9][0-9m]*"),
    *("tokenizer.mm.model.v[0-9]*", "prophetnet.tokenizer", "spm_char.model", "bpe.codes"),
    *("source.spm", "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json"),
    *("byte_maps.json", "entity_vocab.json", "word_pronunciation.json", "word_shape.json"),
)
# A few tokenizers that have no tokenizer.json read these files. Beside a tokenizer.json, a file
# with such a name probably belongs to the user and not to the model.
RARE_VOCABULARIES = ("dict.txt", "emoji.json", "normalizer.json", "*.tiktoken")

_SUBJECT = (
    r"(models?|code|weights|agreement|community|third[-_ ]?party|acceptable|prohibited|en|zh|cn"
    r"|apache|mit|bsd|cc|by|nc|sa|openrail|llama|gemma|qwen|deepseek|nvidia)?[\d.]*"
)
_LICENCE = re.compile(
    rf"({_SUBJECT}[-_ ]){{0,4}}(licen[cs]es?|notices?|copying|copyright|use[-_ ]policy)"
    rf"([-_. ]{_SUBJECT}){{0,4}}(\.(txt|md|rst|pdf|html|docx))?",
    re.IGNORECASE,
)


def is_licence(name: str) -> bool:
    """Recognize licences such as `LICENSE-MODEL` and `NOTICE.txt`, but not `license_keys.txt`."""
    return bool(_LICENCE.fullmatch(name))


def is_card_or_licence(name: str) -> bool:
    """Recognize the model card and licences, which don't affect what the model computes."""
    return name.lower() == CARD or is_licence(name)


def is_read_by_name(name: str, beside: Collection[str]) -> bool:
    """Return whether loaders open this file by default. `beside` lists the files in its folder."""
    rare = () if "tokenizer.json" in beside else RARE_VOCABULARIES
    return any(fnmatchcase(name, pattern) for pattern in (*SETTINGS, *TOKENIZER, *rare))


def is_settings(path: str) -> bool:
    return PurePosixPath(path).name in SETTINGS
