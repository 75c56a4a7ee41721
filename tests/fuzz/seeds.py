"""The seed corpus: valid requests, files and answers for the fuzzer to mutate."""

from PIL import Image

from chats import data_url, document, picture, saved, turn, user, video
from files import numbered_frame, pdf, video_file
from tools import RESET, SCRIPT, SHAPE, ZOOM
from videos import with_display_matrix

SMALL = picture(8, 6)
URL = data_url(saved(SMALL))
VIDEO = video_file(map(numbered_frame, range(3)), container="webm", codec="libvpx")
SIDEWAYS = Image.Exif()
SIDEWAYS[0x0112] = 6

FILES = [
    *(saved(SMALL, kind, exif=SIDEWAYS) for kind in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF")),
    *(saved(SMALL.convert("P"), kind, transparency=0) for kind in ("GIF", "PNG", "BMP")),
    saved(Image.new("I;16", (3, 2)), "TIFF"),
    pdf("One", size=(20, 30)),
]
VIDEOS = [VIDEO, with_display_matrix(video_file(map(numbered_frame, range(3))), 0, 1, -1, 0)]
URLS = [URL, "data:,a%20b", "file:///a.png", "http://pictures.invalid/a.png"]
ANSWERS = [
    "<think>" + "".join(SCRIPT),
    '<tool_call>{"arguments": "{\\"a\\": [1e9]}", "name": "zoom"}</tool_call> and',
]

CALL = {"id": "1", "type": "function", "function": {"name": "zoom", "arguments": '{"factor": 2}'}}
HISTORY = [
    {"role": "developer", "content": "Be brief."},
    user("Hi"),
    {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [CALL]},
    turn("tool", "Done") | {"tool_call_id": "1"},
]
SAMPLING = {
    **dict.fromkeys(["n", "max_tokens", "min_tokens", "top_k", "seed", "repetition_penalty"], 1),
    **dict.fromkeys(["temperature", "top_p", "min_p", "presence_penalty"], 0.5),
    "logit_bias": {"5": 1},
    "stop": ["."],
    "stop_token_ids": [5],
    "stream_options": {"include_usage": True},
    "cache_salt": "salt",
    "model": None,
}
OPTIONS = {"min_pixels": 1024, "max_pixels": 4096, "fps": 2.0, "num_frames": 2}
CHATS = [
    {"messages": HISTORY, "logprobs": True, "top_logprobs": 2} | SAMPLING,
    {"messages": HISTORY, "tools": [ZOOM, RESET], "tool_choice": RESET, "reasoning_effort": "low"},
    {"messages": HISTORY, "tools": [ZOOM], "response_format": {"type": "json_object"}},
    {
        "messages": [user("Go"), turn("assistant", "The")],
        "continue_final_message": True,
        "chat_template_kwargs": {"enable_thinking": False},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SHAPE}},
    },
    {
        "messages": [user({"image_url": {"url": URL, "detail": "low"}}, document(FILES[-1]))],
        "mm_processor_kwargs": OPTIONS,
    },
    {"messages": [user(video(VIDEO))], "media_io_kwargs": {"video": {"num_frames": 2}}},
]
ITEMS = [
    {"role": "user", "content": [{"type": "input_image", "image_url": URL}]},
    {"type": "reasoning", "summary": [{"text": "Hm"}]},
    {"type": "function_call", "call_id": "1", "name": "zoom", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "Done"},
]
IMAGE = {"type": "image", "source": {"type": "url", "url": URL}}
BLOCKS = [
    user(IMAGE, {"type": "document", "title": "A", "source": {"type": "content", "content": "B"}}),
    turn(
        "assistant",
        {"type": "thinking", "thinking": "", "signature": "vlm-server.1.SG0="},
        {"type": "tool_use", "id": "1", "name": "zoom", "input": {"factor": 2}},
    ),
    user({"type": "tool_result", "tool_use_id": "1", "content": [IMAGE], "is_error": True}),
]
MESSAGES = {
    "messages": BLOCKS,
    "system": "Be brief.",
    "tools": [{"name": "zoom", "input_schema": SHAPE, "input_examples": [{"factor": 2}]}],
    "tool_choice": {"type": "tool", "name": "zoom", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 1, "display": "omitted"},
    "output_config": {"effort": "low"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "stop_sequences": ["."],
}
GRAMMARS = [{"regex": "a+"}, {"choice": ["a"]}, {"grammar": 'root ::= "a"'}, {"json": "{}"}]
REQUESTS = [
    *(("/v1/chat/completions", body) for body in CHATS),
    *(("/v1/completions", {"prompt": ["a", [5]], "structured_outputs": each}) for each in GRAMMARS),
    ("/v1/completions", {"prompt": "<|image_pad|>", "echo": True, "logprobs": 1} | SAMPLING),
    ("/v1/responses", {"input": ITEMS, "instructions": "Be brief.", "metadata": {"a": "b"}}),
    (
        "/v1/responses",
        {
            "input": "Hi",
            "tools": [{"type": "function"} | ZOOM["function"]],
            "tool_choice": {"type": "function", "name": "zoom"},
            "text": {"format": {"type": "json_schema", "schema": SHAPE}},
            "reasoning": {"effort": "low"},
        },
    ),
    ("/v1/messages", MESSAGES),
    ("/v1/messages/count_tokens", MESSAGES),
    ("/invocations", {"prompt": "Hi", "request_id": "a", "truncation_side": "right"}),
    ("/tokenize", {"messages": HISTORY, "return_token_strs": True}),
    ("/tokenize", {"prompt": "Hi", "add_special_tokens": False}),
    ("/tokenize/media", CHATS[4]),
    ("/detokenize", {"tokens": [5, 200]}),
]
