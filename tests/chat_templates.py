"""Chat templates in the styles of several model families, written for these tests."""

from quant_pipeline.preflight.rehearsal.twin import byte_tokenizer

TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"


def template(trace="", call="", prompt="", end_of_call="</s>"):
    """`trace` and `call` render an assistant's fields, and `prompt` ends the generation prompt."""
    return (
        f"<s>{TOOLS if call is not None else ''}"
        "{% for m in messages %}{{ m.role }}:"
        "{% if m.role == 'assistant' and loop.last %}" + trace + "{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + (call or "") + "{% endfor %}"
        "{% if m.tool_calls %}" + end_of_call + "{% else %}</s>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}assistant:" + prompt + "{% endif %}"
    )


THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
# The model opens its own trace, as Qwen3 does.
OPENS_TRACE = template(THINK, None)
# The prompt opens a trace that the template never renders, as DeepSeek-R1's does.
PROMPT_OPENS_TRACE = template("", None, "<think>\n")
# The trace is a channel between special tokens, as gpt-oss's is.
CHANNELS = template(
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|channel|>final<|message|>",
    None,
)
HERMES_CALL = (
    '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>'
)


def tokenizer_with(chat_template, special=("<|channel|>", "<|message|>", "<|end|>", "<|call|>")):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([*special], special_tokens=True)
    tokenizer.chat_template = chat_template
    return tokenizer
