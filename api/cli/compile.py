"""The `vlm-server compile` command."""

import argparse

from vlm_server.llm.pipeline import Pipeline
from vlm_server.settings.settings import Settings


def run(settings: Settings, _: argparse.Namespace) -> None:
    """Starts the engine as `serve` does, which fills its caches, and then stops it."""
    pipeline = Pipeline(settings)
    pipeline.close()
    target = pipeline.deployment.target
    if target.device == "neuron":
        print(f"Every graph is compiled. Serving with these settings finds them in {target.cache}")
    elif target.device == "cuda":
        print("Every graph compiles. On cuda that is quick, and none is kept.")
    elif target.weight_cache_bytes:
        print(f"The model loads. Weights that are slow to pack are cached in {target.cache}")
    else:
        print("The model loads. The weight cache is off, so nothing is kept.")
