"""The generation pipeline that the HTTP server uses, and LLM and AsyncLLM on top of it."""
