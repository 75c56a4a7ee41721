"""How each model family writes its reasoning and its tool calls. One file for each format."""
