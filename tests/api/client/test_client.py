import asyncio
import io
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from PIL import ExifTags, Image
from pydantic import BaseModel

from chats import data_url, document, picture, saved, user, video
from files import numbered_frame, pdf, video_file
from live import wait_for
from relay import refusal, relaying
from vlm_server import AsyncClient, Client
from vlm_server.api.client import media

GREEDY = {"temperature": 0, "max_tokens": 8}
ENDLESS = {"extra_body": {"ignore_eos": True, "n": 128}}
PHOTO = picture(150, 90)


class Verdict(BaseModel):
    side: Literal["left", "right"]
    is_sure: bool


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as one:
        yield one


def test_every_form_of_a_picture_gets_the_servers_answer(client, server, tmp_path, monkeypatch):
    (path := tmp_path / "Été #1.dat").write_bytes(data := saved(PHOTO))
    monkeypatch.setenv("HOME", str(tmp_path))
    expected = server.text([user(PHOTO, "What?")])
    assert expected != server.text([user(picture(150, 90, seed=1), "What?")])
    forms = path, str(path), f"~/{path.name}", data, io.BytesIO(data), data_url(data), PHOTO
    assert [client.ask("What?", form, **GREEDY) for form in forms] == [expected] * len(forms)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", "RGB"), ("JPEG", "CMYK"), ("TIFF", "RGB"), ("PNG", "P"), ("AVIF", "RGB")],
)
def test_a_pillow_image_is_seen_as_its_file_is(client, kind, mode):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = saved(PHOTO.convert(mode), kind, exif=exif.tobytes())
    answers = (client.ask("?", form, **GREEDY) for form in (data, Image.open(io.BytesIO(data))))
    assert len(set(answers)) == 1


def test_pdfs_and_videos_are_known_by_their_bytes(client, server):
    frames = [numbered_frame(number) for number in range(6)]
    files = [(pdf("One", "Two", size=(90, 120)), document)]
    files += [
        (video_file(frames, container=kind), video) for kind in ("mp4", "mov", "matroska", "avi")
    ]
    for data, as_part in files:
        assert client.ask("?", data, **GREEDY) == server.text([user(as_part(data), "?")])


def test_a_link_is_left_to_the_server_and_known_by_its_suffix():
    link = "https://example.com/a.MP4?size=2"
    assert media.part(link) == {"type": "video_url", "video_url": {"url": link}}
    link = "https://example.com/a?name=b.mp4"
    assert media.part(link, "low")["image_url"] == {"url": link, "detail": "low"}


def test_a_conversation_sends_its_turns_and_forgets_a_failed_one(client, server):
    chat = client.conversation(system="Be brief.", **GREEDY)
    first = chat.ask("What?", PHOTO)
    with pytest.raises(openai.BadRequestError, match="not an image"):
        chat.ask("And this?", b"junk")
    count, stream = chat.count_tokens("Why?"), chat.stream("Why?")
    pieces = list(stream)
    messages = [
        {"role": "system", "content": "Be brief."},
        user(PHOTO, "What?"),
        {"role": "assistant", "content": first},
        user("Why?"),
    ]
    assert "".join(pieces) == stream.answer == server.text(messages)
    assert len(pieces) > 1
    assert (stream.answer.usage.prompt_tokens, stream.answer.finish_reason) == (count, "length")
    assert len(chat.messages) == 4


def test_reasoning_is_separate_from_the_answer(scripted):
    heard = []
    answer = Client(scripted.url).ask("?", temperature=0, on_reasoning=heard.append)
    assert answer.reasoning == "".join(heard) == "Let me look."
    assert answer.startswith("One moment.")


def test_parse_gives_the_model_or_says_that_the_tokens_ran_out(client):
    assert client.parse(Verdict, "Which?", PHOTO, temperature=0).side in ("left", "right")
    with pytest.raises(ValueError, match="tokens ran out before the Verdict"):
        client.parse(Verdict, "Which?", max_tokens=2)


def aborted(server):
    return server.metric("vllm:request_success_total", finished_reason="abort")


def test_leaving_a_stream_cancels_its_request(client, server):
    before, chat = aborted(server), client.conversation()
    for _ in chat.stream("Go on.", **ENDLESS):
        break
    wait_for(lambda: aborted(server) > before, 30)
    assert chat.messages == []


def test_the_async_client_does_the_same(client, server):
    async def main():
        async with AsyncClient(server.url) as async_client:
            together = (async_client.ask(question, PHOTO, **GREEDY) for question in "ab")
            assert await asyncio.gather(*together) == [client.ask(q, PHOTO, **GREEDY) for q in "ab"]
            assert await async_client.count_tokens("a", PHOTO) == client.count_tokens("a", PHOTO)
            verdict = await async_client.parse(Verdict, "?", temperature=0)
            assert verdict == client.parse(Verdict, "?", temperature=0)

            ours, theirs = async_client.conversation(**GREEDY), client.conversation(**GREEDY)
            assert await ours.ask("a", PHOTO) == theirs.ask("a", PHOTO)
            assert [piece async for piece in ours.stream("b")] == list(theirs.stream("b"))
            before = aborted(server)
            async with async_client.stream("Go on.", **ENDLESS) as stream:
                await anext(stream)
            wait_for(lambda: aborted(server) > before, 30)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda c: c.ask("?", "missing.jpg"), FileNotFoundError, "missing.jpg"),
        (lambda c: c.ask("?", b""), ValueError, "empty"),
        (lambda c: c.ask("?", [PHOTO]), TypeError, "not list"),
        (lambda c: c.ask(PHOTO, "?"), TypeError, "question comes first"),
        (lambda c: c.ask("?", max_token=3), TypeError, "did you mean 'max_tokens'"),
        (lambda _: Client("ftp://127.0.0.1"), ValueError, "a URL such as http"),
        (lambda _: Client("http://me:secret@127.0.0.1"), ValueError, "cannot hold a password"),
        (lambda _: Client(api_key="clé"), ValueError, "header"),
    ],
)
def test_a_mistake_is_named(client, call, error, cause):
    with pytest.raises(error, match=cause):
        call(client)


def test_a_file_that_no_request_could_hold_is_not_sent(client, monkeypatch):
    monkeypatch.setattr(media, "MAX_BYTES", 1 << 20)
    with pytest.raises(ValueError, match="larger than 1 MiB"):
        client.ask("?", io.BytesIO(bytes(2 << 20)))


def test_the_address_in_its_usual_spellings(server):
    bare = server.url.removeprefix("http://")
    for url in bare, f"{server.url}/", f" {server.url}/v1/\n", f"{server.url}/v1/chat/completions":
        assert Client(url, wait=0).model_name() == "tiny"
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        Client(server.url, model="other").ask("?")


def test_it_waits_for_a_starting_server_but_not_for_ever(server, caplog):
    with socket.socket() as reserved, ThreadPoolExecutor() as pool:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        with pytest.raises(ConnectionError, match=f"{port} within 0 s: .*refused"):
            Client(f"127.0.0.1:{port}", wait=0).ask("?")
        name = pool.submit(Client(f"127.0.0.1:{port}", wait=30).model_name)
        wait_for(lambda: "Waiting up to 30 s" in caplog.text)
        reserved.close()
        with relaying(server, port) as relay:
            assert name.result() == "tiny"
            relay.replies["GET"] += [refusal(503), None, refusal(401)]
            assert asyncio.run(AsyncClient(relay.url).model_name()) == "tiny"
            with pytest.raises(openai.AuthenticationError):
                Client(relay.url).model_name()


def test_a_wrong_address_is_not_waited_for(server):
    with relaying(server) as relay:
        relay.replies["GET"] += [(200, {"Content_Type": "text/html"}, b"<html>")]
        for url in relay.url, f"{server.url}/elsewhere":
            with pytest.raises(ConnectionError, match="is it the right address"):
                Client(url, wait=20).ask("?")
    secure = server.url.replace("http", "https")
    with pytest.raises(ConnectionError, match="TLS with"):
        Client(secure, wait=20).ask("?")
    with pytest.raises(ConnectionError, match="TLS with"):
        asyncio.run(AsyncClient(secure, wait=20).ask("?"))


def test_only_its_own_key_is_sent_and_never_through_a_proxy_to_loopback(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "private")
    with relaying(server) as relay, relaying(server) as proxy:
        for each in relay, proxy:  # neither may pass a request on, which would take the proxy
            each.replies["GET"] += [(200, {}, b'{"data": [{"id": "tiny"}]}')] * 3
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        Client(relay.url, wait=0).model_name()
        monkeypatch.setenv("VLM_SERVER_API_KEY", "variable\n")
        Client(relay.url, wait=0).model_name()
        Client(relay.url, wait=0, api_key="given").model_name()
    assert (relay.keys, proxy.keys) == ({"Bearer none", "Bearer variable", "Bearer given"}, set())


def test_half_an_answer_is_not_taken_for_a_whole(server):
    chunk = b'data: {"choices": [{"index": 0, "delta": {"content": "It is"}}]}\n\n'
    with relaying(server) as relay:
        relay.replies["POST"] += [(200, {}, chunk), (200, {"Content_Length": "999"}, chunk)]
        with pytest.raises(ConnectionError, match="before the answer had ended"):
            Client(relay.url).ask("?")
        with pytest.raises(openai.APIConnectionError):
            Client(relay.url).ask("?")


def test_it_imports_nothing_of_the_server():
    program = "import sys; from vlm_server import AsyncClient, Client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "openai" in modules
    assert not {"torch", "fastapi", "tokenizers", "vlm_server.llm"} & set(modules)
