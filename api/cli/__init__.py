"""The vlm-server command."""
