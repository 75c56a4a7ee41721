"""The HTTP server: OpenAI's and Anthropic's routes, vLLM's additions, and the playground."""
