"""Small chat templates that write calls as Qwen3.5 and Gemma 4 do, and ways to read calls back."""

import json

from vlm_server.chat_formats import gemma4, qwen3_5
from vlm_server.chat_formats.deltas import joined
from vlm_server.output.parser import OutputParser, ParserOptions, ToolCallOptions

FORMATS = {"qwen3_5": qwen3_5.FORMAT, "gemma4": gemma4.FORMAT}
# As in the first published templates, null is printed as `None`, and in Qwen3.5 true as `True`.
CALL_MACROS = {
    "qwen3_5": """\
{% macro write(call) %}<tool_call>
<function={{ call.name }}>
{% for key, value in call.arguments | items %}<parameter={{ key }}>
{{ value | tojson if value is iterable and value is not string else value }}
</parameter>
{% endfor %}</function>
</tool_call>{% endmacro %}""",
    "gemma4": """\
{% macro show(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ '{' }}\
{% for key in x | sort %}{{ key }}:{{ show(x[key]) }}{{ '' if loop.last else ',' }}{% endfor %}}\
{% elif x is iterable %}[{% for y in x %}{{ show(y) }}{{ '' if loop.last else ',' }}{% endfor %}]\
{% else %}{{ x if x is none else x | tojson }}{% endif %}{% endmacro %}\
{% macro write(call) %}<|tool_call>call:{{ call.name }}{{ show(call.arguments) }}<tool_call|>\
{% endmacro %}""",
}
TEMPLATES = {
    "qwen3_5": CALL_MACROS["qwen3_5"]
    + """\
{% if reasoning_effort is defined and enable_thinking %}
{% if reasoning_effort not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('no') }}{% endif %}
Effort: {{ reasoning_effort }}.{% endif %}{{ tools | tojson if tools }}
{% for turn in messages %}<|im_start|>{{ turn.role }}
{% if preserve_thinking and turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>\
{% endif %}{{ '' + turn.content }}{% for call in turn.tool_calls %}{{ write(call.function) }}\
{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}""",
    # Results and the answer to them continue the model's turn.
    "gemma4": CALL_MACROS["gemma4"]
    + """\
{{ '<|think|>' if enable_thinking }}{% for tool in tools or [] %}<|tool>{{ show(tool) }}<tool|>\
{% endfor %}{% for turn in messages %}{% if turn.role == 'tool' %}\
<|tool_response>{{ show('' + turn.content) }}<tool_response|>{% else %}<|turn>{{ turn.role }}
{% if turn.reasoning or turn.reasoning_content %}<|channel>thought
{{ turn.reasoning or turn.reasoning_content }}<channel|>{% endif %}{{ '' + turn.content }}\
{% for call in turn.tool_calls %}{{ write(call.function) }}{% else %}<turn|>{% endfor %}\
{% endif %}{% endfor %}{% if messages[-1].role != 'tool' %}<|turn>model
{{ '' if enable_thinking else '<|channel>thought\\n<channel|>' }}\
{% elif enable_thinking %}<|channel>thought
{% endif %}""",
}


def read_calls(chat_format, text, schemas):
    """Parses an output that must hold only calls, and returns their names and arguments."""
    options = ParserOptions(None, ToolCallOptions(chat_format.tool_calls, schemas))
    deltas = joined(OutputParser(options).feed(text, last=True))
    assert [delta.kind for delta in deltas] == ["name", "arguments"] * (len(deltas) // 2), text
    return [(a.text, json.loads(b.text)) for a, b in zip(deltas[::2], deltas[1::2], strict=True)]


def closed_object(*required, **properties):
    closed = {"required": list(required), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed
