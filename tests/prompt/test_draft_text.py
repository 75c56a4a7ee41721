"""A PDF's text layer and a prediction, as tokens to draft from."""

import asyncio
import io
from dataclasses import replace

import pytest

from chats import document, picture, saved, user
from files import pdf, pdf_of
from rig import Prompts
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.tokenizer import load_tokenizer
from vlm_server.prompt import draft_text
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.media.pdf_text import read_text
from vlm_server.prompt.workers import WorkerError, WorkerPool


@pytest.fixture(scope="module")
def prompts(qwen):
    yield (made := Prompts(qwen, max_model_len=4096))
    made.builder.close()


def read(prompts, tokenized):
    return asyncio.run(prompts.builder.draft_texts.read(tokenized, RequestBudget.unlimited()))


def decoded(qwen, text):
    return load_tokenizer(Checkpoint(qwen)).decode(text.token_ids.tolist(), False)


def test_the_prediction_comes_first_and_then_the_last_document(prompts, qwen):
    chat = [user(document(pdf("One", "Two")), document(pdf("Three")), "Read.")]
    text = read(prompts, replace(prompts.tokenize(chat), prediction="<|im_end|>\ud83d"))
    assert decoded(qwen, text) == "<|im_end|>?" + "Three\n\nThree" + "One\n\nTwo\n\nOne\n\nTwo"
    assert text.prediction_length == 2


def test_lines_are_joined_as_a_model_writes_them():
    lines = "BT /F 9 Tf 9 80 Td (A bro-) Tj 0 -11 Td (ken word and) Tj 0 -11 Td (a line) Tj ET"
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]{font}/Contents 4 0 R>>",
        f"<</Length {len(lines)}>>stream\n{lines}\nendstream",
    ]
    layer = read_text(io.BytesIO(pdf_of(objects)), 99) + " \N{LATIN SMALL LIGATURE FI}t"
    assert draft_text.as_model_output(layer) == (
        "A broken word and a line fit\n\nA broken word and\na line fit"
    )


def test_a_scan_has_no_draft_text(prompts):
    assert read(prompts, prompts.tokenize([user(document(saved(picture(90, 90), "PDF")))])) is None


def test_the_text_is_bounded(prompts):
    assert read_text(io.BytesIO(pdf("One", "Three", "Five")), 5) == "One\n\nTh"
    text = read(prompts, replace(prompts.tokenize([user("Hi")]), prediction="橋" * 10**7))
    assert len(text.token_ids) == text.prediction_length == draft_text.MAX_TOKENS


def test_a_layer_is_read_once_for_each_salt_and_a_failure_gives_no_text(prompts, monkeypatch):
    chat = [user(document(pdf("Kept")))]
    seen, salted = prompts.tokenize(chat), prompts.tokenize(chat, "salt")
    first = read(prompts, seen)

    def fail(*_):
        raise WorkerError("takes too long")

    monkeypatch.setattr(WorkerPool, "call", fail)
    assert read(prompts, seen).token_ids.tolist() == first.token_ids.tolist()
    assert read(prompts, salted) is None
