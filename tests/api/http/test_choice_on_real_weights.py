import pytest
from PIL import Image, ImageDraw

from chats import user
from live import serving


@pytest.mark.slow
def test_a_choice_is_the_answer_that_the_model_gives_freely():
    with serving("--mm-processor-kwargs", '{"do_image_splitting": false}') as server:
        answers = set()
        sign = Image.new("RGB", (400, 300), "navy")
        ImageDraw.Draw(sign).text((200, 150), "GARDEN", "white", anchor="mm", font_size=80)
        for question in "Is the background blue?", "Is there a dog?":
            chat = [user(sign, f"{question} Answer yes or no.")]
            free = server.text(chat, max_tokens=1)
            answers.add(free)
            wanted = {"structured_outputs": {"choice": ["yes", "no"]}}
            assert server.text(chat, extra_body=wanted) == free.strip().lower()
        assert answers == {" Yes", " No"}
