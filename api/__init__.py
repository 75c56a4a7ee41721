"""The user-facing interfaces: CLI, HTTP server, cluster proxy and SDK. None handles tensors."""
