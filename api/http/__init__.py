"""The HTTP server: OpenAI's routes, with vLLM's additions."""
