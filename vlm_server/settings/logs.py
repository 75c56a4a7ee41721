"""Sets up logging, with the same format in every process."""

import logging


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("vlm_server").setLevel(logging.INFO)
