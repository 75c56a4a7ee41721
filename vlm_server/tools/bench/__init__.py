"""Times a server from the outside, through OpenAI's chat API."""
