"""vlm-server compile"""

import argparse

from vlm_server.llm.pipeline import Pipeline
from vlm_server.settings.settings import Settings


def run(settings: Settings, _: argparse.Namespace) -> None:
    """Every graph is compiled at the start, so this starts as `serve` does, and stops."""
    pipeline = Pipeline(settings)
    pipeline.close()
    target = pipeline.deployment.target
    if target.device == "neuron":
        print(f"Every graph is compiled. Serving with these settings finds them in {target.cache}")
    else:
        print(f"Every graph compiles. On {target.device} that is quick, and none is kept.")
