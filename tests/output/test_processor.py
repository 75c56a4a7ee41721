import random

import numpy as np
import pytest
from tokenizers import Tokenizer

from vlm_server.chat_formats.deltas import joined
from vlm_server.chat_formats.qwen import FORMAT
from vlm_server.output.parser import OutputParser, ParserOptions, ReasoningOptions, ToolCallOptions
from vlm_server.output.processor import OutputProcessor
from vlm_server.output.stop_strings import StopStrings
from vlm_server.output.vocabulary import Vocabulary
from vlm_server.types.request import EngineOutput, Prompt, Request, SampledToken
from vlm_server.types.sampling import SamplingParams


@pytest.mark.parametrize("skip", [True, False])
def test_pieces_join_to_what_the_tokenizer_decodes(qwen, skip):
    tokenizer, rng = Tokenizer.from_file(str(qwen / "tokenizer.json")), random.Random(0)
    sampling = SamplingParams(skip_special_tokens=skip)
    request = Request(0, Prompt(np.zeros(1), np.zeros((1, 3))), sampling, 99, frozenset())
    for _ in range(200):
        noise = rng.choices(range(tokenizer.get_vocab_size() + 5), k=8)
        ids = tokenizer.encode("é橋🙂").ids + noise
        answer = OutputProcessor(request, Vocabulary(tokenizer), ParserOptions())
        reasons = [None] * (len(ids) - 1) + ["length"]
        pieces = [
            answer.add(EngineOutput(0, SampledToken(n), 0, r))
            for n, r in zip(ids, reasons, strict=True)
        ]
        assert "".join(piece.text for piece in pieces) == tokenizer.decode(ids, skip)


@pytest.mark.parametrize("keep", [True, False])
def test_a_stop_cuts_at_the_same_place_however_the_text_arrives(keep):
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("abc", k=rng.randint(1, longest)))

    for _ in range(2000):
        stops, pieces = [word(5), word(5)], [word(4) for _ in range(4)]
        right = text = "".join(pieces)
        for end in reversed(range(len(text) + 1)):
            if found := [len(stop) for stop in stops if text[:end].endswith(stop)]:
                right = text[: end if keep else end - max(found)]
        cutter, ours = StopStrings(stops, keep), ""
        while pieces and not cutter.found:
            ours += cutter.feed(pieces.pop(0), last=not pieces)
        assert ours == right


def test_characters_that_span_tokens_reach_reasoning_content_and_arguments_whole(qwen):
    tokenizer = Tokenizer.from_file(str(qwen / "tokenizer.json"))
    text = '橋🙂</think>é<tool_call>{"name": "a", "arguments": {"橋": "🙂"}}</tool_call>'
    ids, vocabulary = tokenizer.encode(text).ids, Vocabulary(tokenizer)
    form = ParserOptions(
        ReasoningOptions(FORMAT.reasoning, True), ToolCallOptions(FORMAT.tool_calls, {})
    )
    request = Request(0, Prompt(np.zeros(1), np.zeros((1, 3))), SamplingParams(), 99, frozenset())
    for end in range(1, len(ids) + 1):
        answer, deltas = OutputProcessor(request, vocabulary, form), []
        for count, token_id in enumerate(ids[:end], 1):
            ending = "length" if count == end else None
            deltas += answer.add(EngineOutput(0, SampledToken(token_id), 0, ending)).deltas
        whole = OutputParser(form).feed(tokenizer.decode(ids[:end]), last=True)
        assert joined(deltas) == joined(whole)
    assert [delta.text for delta in joined(deltas)] == ["橋🙂", "é", "a", '{"橋": "🙂"}']
