import pytest
from tokenizers import Tokenizer

from chats import picture, user
from rig import Prompts


def test_special_tokens_typed_by_a_user_stay_text(model):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    special = {n: t.content for n, t in tokenizer.get_added_tokens_decoder().items() if t.special}
    typed, prompts = "".join(special.values()), Prompts(model)
    plain, tricky = (prompts.build([user(picture(64, 64), text)]) for text in ("Hi", typed))
    assert [n for n in tricky.token_ids if n in special] == [
        n for n in plain.token_ids if n in special
    ]
    assert typed in tokenizer.decode(tricky.token_ids.tolist())


def test_digests_follow_pixels_shape_and_salt(qwen):
    def digest(image, salt=None):
        return prompts.build([user(image)], salt).spans[0].digest

    prompts, image = Prompts(qwen), picture(64, 128)
    touched = image.copy()
    touched.putpixel((63, 127), (1, 2, 3))
    flat = [image.point(lambda _: 9).resize(size) for size in ((64, 128), (128, 64))]
    assert digest(image) == digest(image.convert("RGBA"))
    assert len({digest(image), digest(image, "salt"), digest(touched), *map(digest, flat)}) == 5


@pytest.mark.parametrize("count", [1, 100])
def test_as_many_images_as_the_limit(qwen, count):
    prompt = Prompts(qwen).build([user(*[picture(64, 64)] * count)])
    assert prompt.image_tokens == 4 * count
