"""A model's files are those that something reads, in a folder and in a remote listing alike."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from quant_pipeline.checkpoint.file_names import is_licence, is_read_by_name
from quant_pipeline.checkpoint.local_paths import without_local_paths
from quant_pipeline.checkpoint.source_files import local_files, model_files
from quant_pipeline.fs.digests import file_digest, value_digest
from quant_pipeline.hub.fetch import former_revision, resolve_model

STRAYS = [
    *("customer_chats.txt", "service-account.json", "train.py", "trainer_state.json"),
    *("license_keys.json", "license_keys.txt", "README_internal.txt", "notice_to_staff.md"),
    *("churn.model", "prompt.jinja", "tokenizer.model.bak", "modeling_old.py", "__init__.py"),
]
STRAY_FOLDERS = ["data/config.json", "checkpoint-5/tokenizer.json", "old_tokenizer/vocab.txt"]


def blank(*names):
    return dict.fromkeys(names, "")


FAMILIES = {
    "qwen": blank("vocab.json", "merges.txt", "tokenizer.json", "chat_template.jinja", "LICENSE")
    | {"generation_config.json": {}},
    "mistral": blank("tekken.json", "tokenizer.model.v3", "params.json", "README.md"),
    "llama": blank("tokenizer.model", "LICENSE.txt", "USE_POLICY.md", "Notice"),
    "kimi": blank("tiktoken.model", "configuration_deepseek.py", "THIRD_PARTY_NOTICES.md")
    | {
        "config.json": {"auto_map": {"AutoModel": "modeling_deepseek.Model"}},
        "modeling_deepseek.py": "from .configuration_deepseek import Config",
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["tokenization_kimi.T", None]}},
        "tokenization_kimi.py": "def f():\n    from .tool_declaration_ts import encode",
        "tool_declaration_ts.py": "from .tokenization_kimi import f",
    },
    "glm": blank("ice_text.model", "MODEL_LICENSE")
    | {
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["org/glm--tokenization.T"]}},
        "tokenization.py": 'NAMES = {"vocab_file": "ice_text.model"}\n'
        'if __name__ == "__main__":\n    open("customer_chats.txt")',
    },
    "internvl": blank("conversation.py", "layers/__init__.py", "layers/norm.py", "shared.py")
    | {
        "config.json": {"llm_config": {"auto_map": {"AutoModel": "modeling_internlm2.Model"}}},
        "modeling_internlm2.py": "from . import conversation\nfrom .layers.attention import A",
        "layers/attention.py": "from .norm import N\nfrom ..shared import S",
    },
    "phi": blank("processing_phi.py", "qformer_tokenizer/vocab.txt", "speech/codec.npz")
    | {
        "config.json": {"speech_dir": "speech", "auto_map": {"AutoModel": "modeling_phi.Model"}},
        "modeling_phi.py": "def load(config):\n    return config.speech_dir",
        "preprocessor_config.json": {"auto_map": {"AutoProcessor": "processing_phi.Processor"}},
    },
    "nemotron": blank("nano_reasoning_parser.py", "toolcall_parser.py", "terms.pdf")
    | {
        "README.md": "---\nlicense_link: terms.pdf\n---\nRun train.py on customer_chats.txt.\n"
        "vllm serve --reasoning-parser-plugin nano_reasoning_parser.py \\\n"
        '  --tool-parser-plugin "Nemotron-Nano/toolcall_parser.py"'
    },
    "embedding": blank("2_Dense/model.safetensors", "custom_st.py")
    | {
        "modules.json": [{"path": "", "type": "custom_st.T"}, {"path": "./2_Dense"}],
        "2_Dense/config.json": {},
        "sentence_bert_config.json": {},
    },
    "templates": blank("additional_chat_templates/tools.jinja", "tokenizer.4.0.json")
    | {"tokenizer_config.json": {"fast_tokenizer_files": ["tokenizer.4.0.json"]}},
    "fine-tune": {
        "config.json": {"train_file": "customer_chats.txt", "data_dir": "data", "output_dir": "."}
    },
}


def save(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_only_what_is_read_belongs_to_the_model(tmp_path, family):
    own = {"config.json": {}, "model.safetensors": ""} | FAMILIES[family]
    inside = {f"{Path(name).parent}/notes.txt" for name in own if "/" in name}
    folders = STRAY_FOLDERS[: 2 if "preprocessor_config.json" in own else 3]
    contents = blank(*STRAYS, *folders, *inside) | own
    save(tmp_path, contents)
    left = sorted([*STRAYS, *inside, *(f"{Path(name).parent}/" for name in folders)])
    for found in (local_files(tmp_path), model_files(contents, tmp_path.joinpath)):
        assert (found.all, found.left_behind) == (sorted(own), left)


def test_links_are_followed_only_under_the_names_that_are_read(tmp_path):
    elsewhere = save(tmp_path / "elsewhere", blank("blob", "a.jinja", "secret.txt", "x.py"))
    config = {"auto_map": {"AutoModel": "../elsewhere/x.M", "AutoConfig": f"{elsewhere}/x.C"}}
    modules = [{"path": "../elsewhere"}]
    contents = {"config.json": config, "model.safetensors": "", "modules.json": modules}
    model = save(tmp_path / "model", contents)
    (model / "tokenizer.json").symlink_to(elsewhere / "blob")
    (model / "notes.txt").symlink_to(elsewhere / "secret.txt")
    (model / "additional_chat_templates").symlink_to(elsewhere)
    (model / "vocab.json").symlink_to(elsewhere / "gone")
    assert local_files(model).others == [
        *("additional_chat_templates/a.jinja", "config.json", "modules.json", "tokenizer.json")
    ]


def test_every_vocabulary_of_the_installed_transformers_is_known():
    root = Path(find_spec("transformers").origin).parent
    tables = (
        table
        for file in root.glob("models/*/tokenization_*.py")
        for table in re.findall(r"^VOCAB_FILES_NAMES = \{(.*?)\}", file.read_text(), re.M | re.S)
    )
    names = {name for table in tables for name in re.findall(r': "(.+?)"', table)}
    assert len(names) > 15
    assert {name for name in names if not is_read_by_name(name, ())} == set()


@pytest.mark.parametrize("name", ["LICENSE-MODEL", "LICENSE.DeepSeek", "licence.md", "COPYING"])
def test_licences_go_by_several_names(name):
    assert is_licence(name)


def test_a_stray_file_changes_only_the_revision_of_older_recipes(tmp_path):
    save(tmp_path, {"config.json": {}, "model.safetensors": "", "README.md": ""})
    clean = resolve_model(str(tmp_path))
    assert former_revision(clean.name) == clean.revision
    save(tmp_path, blank("train.py", "a_tokenizer/notes.csv", "logs/a.txt", "args.bin"))
    hashed = ["a_tokenizer/notes.csv", "config.json", "model.safetensors", "train.py"]
    assert resolve_model(str(tmp_path)) == clean
    assert former_revision(clean.name) == value_digest(
        {name: file_digest(tmp_path / name) for name in hashed}
    )


def test_settings_lose_their_paths_and_nothing_else():
    kept = {
        "speech_dir": "./speech",
        "vision_tower": "openai/clip-vit",
        "eos_token": "/end",
        "stop_strings": ["/think"],
        "drop_path": 0.1,
        "prompts": {"query": "/no_think", "code": "Read /etc/hosts and answer: "},
        "added_tokens_decoder": {"7": {"content": "/a/b"}},
        "license_link": "https://example.org/a/terms.txt",
        "paper": "https://example.org/a",
        "auto_map": {"AutoModel": "modeling.Model"},
        "text_config": {"_name_or_path": "org/base"},
    }
    paths = {
        "_name_or_path": "runs/acme",
        "vocab_file": "/home/me/vocab.json",
        "train_file": "chats.jsonl",
        "teacher": "s3://bucket/teacher",
        "base": "C:\\models\\base",
        "init": "../base",
        "use_auth_token": "hf_secret",
        "hub_token": "hf_secret",
        "wandb_api_key": "secret",
        "prompt_template": "/home/me/prompt.txt",
        "data_pattern": "/mnt/acme/*.jsonl",
        "train_data": "data/acme/chats.jsonl",
        "command": "python train.py --data=/mnt/acme/x",
        "/mnt/acme/a.jsonl": 0.5,
    }
    nested = {"vision_config": {"_name_or_path": "runs/acme/vit", "sources": ["~/a", "b"]}}
    cleaned = without_local_paths(kept | paths | nested, "config.json", ["speech/codec.npz"])
    assert cleaned == kept | {"vision_config": {"sources": ["b"]}}
    without_code = {"text_config": {"_name_or_path": "runs/acme"}}
    assert without_local_paths(without_code, "config.json", []) == {"text_config": {}}
