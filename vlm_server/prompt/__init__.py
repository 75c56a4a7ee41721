"""Messages and media to token ids, positions and spans. Refuses all that can be refused."""
