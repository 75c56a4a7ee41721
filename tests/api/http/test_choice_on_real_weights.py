import pytest
from PIL import Image

from chats import user
from live import serving


@pytest.mark.slow
def test_a_choice_is_the_answer_that_the_model_gives_freely():
    with serving("--mm-processor-kwargs", '{"do_image_splitting": false}') as server:
        answers = set()
        for colour in "red", "blue":
            chat = [user(Image.new("RGB", (99, 99), colour), "Is this red? Answer yes or no.")]
            free = server.text(chat, max_tokens=1)
            answers.add(free)
            wanted = {"structured_outputs": {"choice": ["yes", "no"]}}
            assert server.text(chat, extra_body=wanted) == free.strip().lower()
        assert answers == {" Yes", " No"}
