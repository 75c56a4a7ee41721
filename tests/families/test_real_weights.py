"""SmolVLM-256M, from the hub."""

import pytest
from PIL import Image, ImageDraw
from transformers import PreTrainedTokenizerFast

import oracle
from chats import document, picture, user
from checkpoints import SMOLVLM
from files import pdf
from live import serving
from rig import Prompts, Rig

ONE_TILE = {"do_image_splitting": False}


def sign(word, colour):
    image = Image.new("RGB", (400, 300), colour)
    ImageDraw.Draw(image).text((200, 150), word, "white", anchor="mm", font_size=80)
    return image


def test_the_default_model_reads_a_sign_and_a_pdfs_heading():
    with serving("--mm-processor-kwargs", '{"do_image_splitting": false}') as server:
        for word in ("HARBOUR", "GARDEN"):
            reply = server.chat(
                [user(sign(word, "navy"), "What does the sign say?")], max_tokens=30
            )
            assert word.lower() in reply.choices[0].message.content.lower()
            assert reply.choices[0].finish_reason == "stop"
        question = user(document(pdf("Annual Report")), "What is the title of this page?")
        assert "annual report" in server.text([question], max_tokens=30).lower()


@pytest.mark.parametrize(
    "text", ["In 2024, 1234567 items cost $3.50", "  two\n\n\nlines\t \r\n", "naïve 橋 🙂 x² 42"]
)
def test_token_ids(text):
    chat = [user(picture(1024, 768), text)]
    prompt = Prompts(SMOLVLM).build(chat)
    assert prompt.token_ids.tolist() == oracle.inputs(SMOLVLM, chat)["input_ids"][0].tolist()


def test_the_checkpoints_own_tokenizer_decides():
    # transformers 5 leaves out its step that splits off digits, and gives two single spaces.
    ids = Prompts(SMOLVLM).build([user("a  42")]).token_ids.tolist()
    assert ids[3:7] == PreTrainedTokenizerFast.from_pretrained(SMOLVLM).encode(" a  42")[-4:]


def test_plain_string_content_reaches_the_model():
    prompts = Prompts(SMOLVLM)
    plain = prompts.build([{"role": "user", "content": "Where is the bridge?"}])
    assert (
        plain.token_ids.tolist() == prompts.build([user("Where is the bridge?")]).token_ids.tolist()
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.002), ("bfloat16", 0.25)])
def test_logits(dtype, tolerance):
    chat = [user(sign("RIVER", "darkgreen"), "Describe this image.")]
    answer = Rig(SMOLVLM, dtype=dtype, mm_processor_kwargs=ONE_TILE).answer(chat)
    assert oracle.gap(SMOLVLM, chat, answer, **ONE_TILE) < tolerance


@pytest.mark.slow
def test_logits_with_tiles():
    chat = [user(sign("RIVER", "darkgreen").resize((700, 300)), "Describe this image.")]
    assert oracle.gap(SMOLVLM, chat, Rig(SMOLVLM, dtype="float32").answer(chat)) < 0.002
