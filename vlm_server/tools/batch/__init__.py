"""The files that `vlm-server batch` reads and writes."""
