"""A server for vision-language models, behind OpenAI's chat API."""
