"""Supports Mistral's tokenizer file, `tekken.json`, which has no BOS token and no chat template.

Engines get both from the `mistral-common` library, which requires a NumPy version that conflicts
with ours. `TEMPLATE` reproduces that library's prompt format.
"""

from pathlib import Path
from typing import Any

from quant_pipeline.checkpoint.files import read_object

TEKKEN = "tekken.json"
SPECIAL_TOKENS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "pad_token": "<pad>",
}
# The lines are stripped and joined before use, so the indentation adds nothing to the prompt.
TEMPLATE = r"""
{% set users = messages | selectattr('role', 'eq', 'user') | list %}
{% set system = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list %}
{{ bos_token }}
{% for message in messages %}
  {% if message.role == 'system' and version >= 7 %}
    [SYSTEM_PROMPT]{{ message.content }}[/SYSTEM_PROMPT]
  {% elif message.role == 'user' %}
    {% if tools and message is sameas users[0 if version >= 13 else -1] %}
      [AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]
    {% endif %}
    [INST]
    {% if system and version < 7 and message is sameas users[-1] %}
      {{ system | join('\n\n') }}{{ '\n\n' }}
    {% endif %}
    {{ message.content }}[/INST]
  {% elif message.role == 'assistant' %}
    {% if thinks and message.reasoning %}[THINK]{{ message.reasoning }}[/THINK]{% endif %}
    {{ message.content.rstrip(' ') }}
    {% for call in message.tool_calls or [] %}
      {% if version >= 11 %}
        [TOOL_CALLS]{{ call.function.name }}
        {% if call.id and version < 13 %}[CALL_ID]{{ call.id }}{% endif %}
        [ARGS]{{ call.function.arguments | tojson }}
      {% else %}
        {{ '[TOOL_CALLS][' if loop.first else ', ' }}
        {{ (dict(call.function, id=call.id) if call.id else call.function) | tojson }}
        {{ ']' if loop.last }}
      {% endif %}
    {% endfor %}
    {{ eos_token }}
  {% elif message.role == 'tool' %}
    [TOOL_RESULTS]
    {% if version < 7 %}
      {{ {'content': message.content, 'call_id': message.tool_call_id | default('')} | tojson }}
    {% else %}
      {% if version < 13 %}{{ message.tool_call_id }}[TOOL_CONTENT]{% endif %}
      {{ message.content }}
    {% endif %}
    [/TOOL_RESULTS]
  {% endif %}
{% endfor %}
"""


def relies_on_tekken(folder: Path) -> bool:
    """Return whether only Mistral's own tokenizer gives this model its BOS token or chat format."""
    if not (folder / TEKKEN).is_file():
        return False
    settings = folder / "tokenizer_config.json"
    has_template = any(folder.glob("chat_template.*")) or (
        settings.is_file() and read_object(settings).get("chat_template")
    )
    return not (has_template and (folder / "tokenizer.json").is_file())


def complete_tekken(tokenizer: Any, source: Path) -> None:
    """Add the special tokens and chat template that transformers' conversion of the file omits."""
    if not (source / TEKKEN).is_file():
        return
    if not (source / "tokenizer.json").is_file():
        for name, token in SPECIAL_TOKENS.items():
            if getattr(tokenizer, name) is None:
                setattr(tokenizer, name, token)
        tokenizer.add_bos_token = True
    if not tokenizer.chat_template:
        version = int(read_object(source / TEKKEN)["config"]["version"].removeprefix("v"))
        thinks = "[THINK]" in tokenizer.get_added_vocab()
        settings = f"{{% set version = {version} %}}{{% set thinks = {thinks} %}}"
        tokenizer.chat_template = settings + "".join(map(str.strip, TEMPLATE.splitlines()))
