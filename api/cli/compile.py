"""The `vlm-server compile` command."""

import argparse

from vlm_server.llm.pipeline import Pipeline
from vlm_server.settings.settings import Settings


def run(settings: Settings, _: argparse.Namespace) -> None:
    """Starts the engine as `serve` does, which compiles every graph, and then stops it."""
    pipeline = Pipeline(settings)
    pipeline.close()
    target = pipeline.deployment.target
    if target.device == "neuron":
        print(f"Every graph is compiled. Serving with these settings finds them in {target.cache}")
    else:
        print(f"Every graph compiles. On {target.device} that is quick, and none is kept.")
