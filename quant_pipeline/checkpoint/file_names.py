"""The file names that loaders open without being told to, and the names that licences have.

They were read in transformers 5.23, vLLM 0.35.0 and the sentence-transformers layout that vLLM
reads. A test holds the list to the tokenizer classes of the installed transformers.
"""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

CARD = "readme.md"
# sentence-transformers' list of the steps after the decoder, which vLLM reads too.
MODULES = "modules.json"
# Mistral's own config, which some vLLM releases prefer to config.json.
PARAMS = "params.json"
# These describe the source's weights, or an earlier quantization of them, and not an export's.
OTHER_CONFIGS = (
    *(PARAMS, "quantize_config.json", "quant_config.json", "quantization_config.json"),
    "hf_quant_config.json",
)
PROCESSORS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
# Settings may name code and further files, and may record where the model was saved.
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
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "tiktoken.model", "*.tiktoken"),
    *("spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("tekken.json", "tokenizer.model.v[0-9]", "tokenizer.model.v[0-9][0-9m]*"),
    *("tokenizer.mm.model.v[0-9]*", "prophetnet.tokenizer", "spm_char.model", "bpe.codes"),
    *("source.spm", "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json"),
    *("byte_maps.json", "entity_vocab.json", "word_pronunciation.json", "word_shape.json"),
)
# A few tokenizers without a tokenizer.json read these. Elsewhere they are likely to be the user's.
RARE_VOCABULARIES = ("dict.txt", "emoji.json", "normalizer.json")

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
    """`LICENSE-MODEL` and `NOTICE.txt` are, and `license_keys.txt` is not."""
    return bool(_LICENCE.fullmatch(name))


def is_paperwork(name: str) -> bool:
    """The model card and licence travel with a model, and change nothing that it computes."""
    return name.lower() == CARD or is_licence(name)


def is_read_by_name(name: str, beside: Collection[str]) -> bool:
    """`beside` has the names of the files in the same folder."""
    rare = () if "tokenizer.json" in beside else RARE_VOCABULARIES
    return any(fnmatchcase(name, pattern) for pattern in (*SETTINGS, *TOKENIZER, *rare))


def is_settings(path: str) -> bool:
    return PurePosixPath(path).name in SETTINGS
