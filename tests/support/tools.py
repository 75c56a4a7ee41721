"""Tool definitions, and the scripted output of a model that reasons and then calls two tools."""

FACTOR = {"factor": {"type": "integer", "minimum": 1, "maximum": 9}}
SHAPE = {
    "type": "object",
    "properties": FACTOR,
    "required": ["factor"],
    "additionalProperties": False,
}
ZOOM = {"type": "function", "function": {"name": "zoom", "parameters": SHAPE}}
RESET = {"type": "function", "function": {"name": "reset"}}
# Each piece is one token, and none may come twice.
SCRIPT = [
    *("Let me", " look.", "\n</thi", "nk>\n\nOne moment.\n", "<tool_call>"),
    *('\n{"name": "zoom", "arguments": {"fac', 'tor": 2}}\n', "</tool_call>"),
    '\n<tool_call>{"name": "reset", "arguments": {}}</tool_call>',
]
