"""Find the files that a model needs besides its weights. Files that nothing reads are omitted.

The search starts from the files that loaders open by default, and follows their references to code,
its relative imports, the files that the code opens, and subfolders.
"""

import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quant_pipeline.checkpoint.file_names import (
    CARD,
    MODULES,
    OTHER_CONFIGS,
    PROCESSORS,
    is_licence,
    is_read_by_name,
    is_settings,
)
from quant_pipeline.checkpoint.files import read_json
from quant_pipeline.checkpoint.model_code import module_files, read_mentions
from quant_pipeline.errors import Refusal

PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
TENSORS = (".safetensors", ".safetensors.index.json", ".npz", ".npy", ".onnx", *PICKLES)
NAMES_A_PATH = re.compile(r"(?!.*name_or_path).*(path|file|folder|dir)(name)?s?")
# The keys of the settings through which transformers itself finds a file.
_FILE_KEYS = (
    *("vocab_file", "merges_file", "tokenizer_file", "spm_file"),
    *("fast_tokenizer_files", "configuration_files"),
)
_MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_TEMPLATES = "additional_chat_templates"
_CUSTOM_GENERATE = "custom_generate/generate.py"
# A model card may tell users to pass one of the model's files to the engine with these options.
_ENGINE_OPTION = re.compile(
    r"(--(?:(?:tool|reasoning)[-_]parser[-_]plugin|chat[-_]template))[\s=\\]+[\"']?"
    r"([^\s\"'`]+\.(?:py|jinja))"
)
_LICENCE_LINK = re.compile(r"^license_link:\s*[\"']?(.+?)[\"']?\s*$", re.MULTILINE)

# A function that lists one folder of the model, where "" is the top. Subfolders end in a slash.
ListFolder = Callable[[str], Collection[str]]


@dataclass
class Needed:
    files: set[str] = field(default_factory=set)
    # The files that are in a subfolder or are named by a setting. They may include pickles.
    parts: set[str] = field(default_factory=set)
    # The Python files that transformers imports.
    code: set[str] = field(default_factory=set)


def needed_files(list_folder: ListFolder, path_of: Callable[[str], Path]) -> Needed:
    """Find the files that the model needs.

    `path_of` may download a file, so it is called only for settings, the code that they name, and
    the model card.
    """
    search, top = _Search(list_folder, path_of), list_folder("")
    search.add_folder("")
    for name in OTHER_CONFIGS:
        search.add(name)
    for name in list_folder(_TEMPLATES):
        if name.endswith(".jinja"):
            search.add(f"{_TEMPLATES}/{name}")
    if any(name in top for name in PROCESSORS):
        # A processor loads each additional tokenizer from a folder named after its attribute.
        for name in top:
            if re.fullmatch(r"\w+_tokenizer/", name):
                search.add_folder(name.rstrip("/"))
    if search.add_code(_CUSTOM_GENERATE):
        search.add("custom_generate/requirements.txt")
    search.add_what_the_code_reads()
    for name in top:
        if name.lower() == CARD:
            search.add_card(name)
    return search.needed


def engine_plugins(card: str, has: Callable[[str], bool]) -> dict[str, str]:
    """Map each file that the model card passes to an engine to the option that takes it."""
    plugins = {}
    for option, path in _ENGINE_OPTION.findall(card):
        # The card's command may prefix the file with the folder that the model was downloaded to.
        steps = path.split("/")
        tails = ("/".join(steps[start:]) for start in range(len(steps)))
        if file := next(filter(has, tails), None):
            plugins[file] = option
    return plugins


def is_hidden(name: str) -> bool:
    """Recognize hidden files, `__pycache__`, and any path that leads outside the model's folder."""
    steps = name.split("/")
    return "\\" in name or any(step[:1] in ("", ".") or step == "__pycache__" for step in steps)


class _Search:
    def __init__(self, list_folder: ListFolder, path_of: Callable[[str], Path]) -> None:
        self.list_folder, self.path_of, self.needed = list_folder, path_of, Needed()
        # The strings and attribute names in the model's code.
        self.strings: set[str] = set()
        self.attributes: set[str] = set()
        # The (key, path) pairs in the settings. A path is needed only if the code uses its key.
        self.named: set[tuple[str, str]] = set()

    def has(self, path: str, ending: str = "") -> bool:
        folder, name = posixpath.split(path)
        if is_hidden(path) or (folder and not self.has(folder, "/")):
            return False
        return name + ending in self.list_folder(folder)

    def add(self, path: str, is_part: bool = False) -> bool:
        """Record a needed file, and return whether it exists and was not recorded before."""
        if not self.has(path):
            return False
        if is_part or "/" in path:
            self.needed.parts.add(path)
        if path in self.needed.files:
            return False
        self.needed.files.add(path)
        if is_settings(path):
            self._follow_settings(path)
        return True

    def add_folder(self, folder: str, is_wanted: Callable[[str], bool] = lambda _: False) -> None:
        names = self.list_folder(folder) if not folder or self.has(folder, "/") else ()
        for name in names:
            if is_read_by_name(name, names) or is_licence(name) or is_wanted(name):
                self.add(posixpath.join(folder, name))

    def add_code(self, path: str) -> bool:
        path = posixpath.normpath(path)
        if path in self.needed.code or not self.has(path):
            return False
        self.needed.code.add(path)
        self.add(path)
        mentions = read_mentions(path, self.path_of(path).read_bytes())
        self.strings |= mentions.strings
        self.attributes |= mentions.attributes
        for imported in mentions.imports:
            self.add_code(imported)
        return True

    def add_what_the_code_reads(self) -> None:
        """Add the files that the model's code opens, repeating until no new file turns up."""
        count = -1
        while count != (count := len(self.needed.files)):
            for key, path in sorted(self.named):
                if key in _FILE_KEYS or key in self.strings or key in self.attributes:
                    self.add(path, is_part=True)
                    self.add_folder(path, lambda n: n.endswith(TENSORS) or n in self.strings)
            for text in sorted(self.strings):
                # Code often names the main weights, which are found and rewritten separately.
                is_weights = re.match(r"(pytorch_)?model\b.*\.safetensors", text)
                if "." in text and not (is_weights or text.endswith((".py", *PICKLES))):
                    self.add(posixpath.normpath(text))

    def add_card(self, name: str) -> None:
        self.add(name)
        text = self.path_of(name).read_bytes().decode(errors="replace")
        for link in _LICENCE_LINK.findall(text):
            if self.has(file := link.rpartition("/")[2]) and not file.endswith(TENSORS):
                self.add(file)
        self.needed.files.update(engine_plugins(text, self.has))

    def _follow_settings(self, path: str) -> None:
        folder, name = posixpath.split(path)
        try:
            settings = read_json(self.path_of(path))
        except Refusal:
            # Skip a damaged settings file here. Whatever loads it later will report the damage.
            return
        for keys, text in json_strings(settings):
            inside = posixpath.normpath(posixpath.join(folder, text))
            is_class = "auto_map" in keys or keys[-1] == "impl" or keys[0] == "types"
            if is_class or (name, keys[-1]) == (MODULES, "type"):
                module = text.rpartition("--")[2].rpartition(".")[0]
                for file in module_files(folder, module) if module else ():
                    self.add_code(file)
            if (name, keys[-1]) == (MODULES, "path"):
                self.add_folder(inside, _MODULE_WEIGHTS.__contains__)
            elif keys[0] == "types" and folder:
                # A sentence-transformers router keeps each of its modules in a folder of its own.
                self.add_folder(posixpath.join(folder, keys[-1]), _MODULE_WEIGHTS.__contains__)
            elif NAMES_A_PATH.fullmatch(keys[-1]):
                self.named.add((keys[-1], inside))


def json_strings(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each string in a JSON value, with the keys that lead to it."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield from json_strings(child, (*keys, key))
    elif isinstance(value, list):
        for child in value:
            yield from json_strings(child, keys)
    elif isinstance(value, str) and keys:
        yield keys, value
