"""Small models with more than one kind of cache, written once for a test run."""

from functools import cache, partial

from gemma4_models import write_gemma4
from qwen3_5_models import write_qwen3_5

WRITERS = {
    "recurrent": write_qwen3_5,
    "two-way": partial(write_gemma4, shape="dense"),
    "experts": partial(write_gemma4, shape="moe"),
    "tail": partial(write_gemma4, shape="e"),
    "two-way tail": partial(
        write_gemma4, shape="e", text={"use_bidirectional_attention": "vision"}
    ),
}
IMAGE_TOKENS = 70
# Without this, a Gemma server is sized for the larger images that a request may ask for.
SMALL_IMAGES = {"mm_processor_kwargs": {"max_soft_tokens": IMAGE_TOKENS}}


def hybrid(name, tmp_path_factory):
    return _written(name, tmp_path_factory.getbasetemp())


@cache
def _written(name, root):
    (folder := root / name.replace(" ", "-")).mkdir()
    return WRITERS[name](folder)
