"""The runner checks page numbers and lengths, because the kernels trust them."""

import numpy as np
import pytest

from rig import GREEDY, Rig
from vlm_server.text_decoder.positions import text_positions
from vlm_server.types.step import Chunk, SamplingRow, StepPlan


@pytest.mark.parametrize("is_decode", [False, True])
@pytest.mark.parametrize(
    ("start", "pages"),
    [(0, [65]), (0, [-1]), (16, [65, 1]), (16, [1]), (-1, [1]), (1024, [1] * 65)],
)
def test_a_bad_page_or_length_is_refused(qwen, is_decode, start, pages):
    rig = Rig(qwen, max_num_seqs=1)
    assert rig.deployment.limits.usable_pages == 64

    def launch(start, pages):
        tokens, rows = np.ones(1, np.int32), [SamplingRow(GREEDY)]
        chunk = Chunk(0, start, tokens, text_positions(0, 1), (pages,), [], rows, is_decode)
        rig.runner.launch(StepPlan(chunks=[chunk]))

    launch(1023, [64] * 64)
    with pytest.raises(IndexError):
        launch(start, pages)
