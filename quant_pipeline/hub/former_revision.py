"""List the files whose digest was a folder's revision in older `recipe.yaml` files.

That revision covered every small file beside the weights, whether or not a loader reads it.
"""

import posixpath
import re
from collections.abc import Callable, Collection
from pathlib import Path

from quant_pipeline.checkpoint.file_names import MODULES
from quant_pipeline.checkpoint.files import read_json
from quant_pipeline.checkpoint.parts import NAMES_A_PATH, PICKLES, is_hidden, json_strings
from quant_pipeline.checkpoint.weight_files import INDEX, SINGLE, listed_weights

_SMALL = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
_VOCABULARIES = ("*.spm", "*.bpe", "*.codes", "*.vocab", "*.tokenizer", "tokenizer.model.*")
_SETTINGS = ("config.json", MODULES, "processor_config.json", "preprocessor_config.json")
_CARD_AND_LICENCE = ("readme", "license", "licence", "notice")


def formerly_hashed(names: Collection[str], path_of: Callable[[str], Path]) -> list[str]:
    """Select the files that were hashed, from `names`, which are all the files under the folder."""
    weights = listed_weights(names.__contains__, lambda name: read_json(path_of(name)))
    named = tuple(
        f"{posixpath.normpath(text)}/"
        for file in _SETTINGS
        if file in names
        for keys, text in json_strings(read_json(path_of(file)))
        if NAMES_A_PATH.fullmatch(keys[-1])
    )

    def was_carried(name: str) -> bool:
        if is_hidden(name) or name.endswith(PICKLES) or name in (SINGLE, INDEX):
            return False
        if f"{name}/".startswith(named) or re.match(
            r"(additional_chat_templates|\w+_tokenizer)/", name
        ):
            return True
        is_vocabulary = "tokenizer.json" not in names and any(map(Path(name).match, _VOCABULARIES))
        is_small = name.endswith(_SMALL) or is_vocabulary
        return is_small and "/" not in name and not name.endswith(".index.json")

    files = {*weights.files, *filter(None, [weights.index]), *filter(was_carried, names)}
    return sorted(name for name in files if not name.lower().startswith(_CARD_AND_LICENCE))
