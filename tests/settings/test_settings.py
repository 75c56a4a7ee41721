import pytest

from vlm_server.settings.settings import Settings
from vlm_server.types.errors import StartError


@pytest.mark.parametrize(
    ("given", "lengths"),
    [
        ({}, (5, 5)),
        ({"prompt_lookup_max": 3}, (3, 3)),
        ({"prompt_lookup_min": 2, "prompt_lookup_max": 4}, (2, 4)),
    ],
)
def test_lookup_lengths(given, lengths):
    config = {"method": "ngram", "num_speculative_tokens": 5} | given
    assert Settings.read({"speculative_config": config}).speculative_config.ngram_range == lengths


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"method": "eagle"}, "ngram"),
        ({"prompt_lookup_min": 4, "prompt_lookup_max": 2}, "is above"),
    ],
)
def test_other_speculation_is_refused(given, cause):
    with pytest.raises(StartError, match=cause):
        Settings.read({"speculative_config": {"num_speculative_tokens": 5} | given})
