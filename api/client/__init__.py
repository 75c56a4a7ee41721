"""The Python SDK: `Client` and `AsyncClient`, over the `openai` package."""

import importlib.util

if not importlib.util.find_spec("openai"):
    raise ModuleNotFoundError(
        "the client needs the openai package: pip install 'vlm-server[client]'", name="openai"
    )
