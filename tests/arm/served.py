"""Whole servers on emulated ARM processors, against transformers on this machine."""

import subprocess

import pytest

import oracle
from agreement import TOLERANCES
from chats import picture, user
from live import serving
from qemu import ARM, PROCESSORS, on
from vlm_server.types.request import SampledToken

QUESTION = [user(picture(120, 90), "What is in this picture?")]


def token_id(entry):
    return int(entry.token.removeprefix("token_id:"))


@pytest.mark.parametrize(("variant", "processor"), PROCESSORS.items(), ids=PROCESSORS)
def test_an_answer_about_a_picture_agrees_with_transformers(qwen, processor, variant):
    flags = "--max-model-len", 512
    extra = {"ignore_eos": True, "return_tokens_as_token_ids": True}
    with serving(qwen, *flags, command=ARM / "vlm-server", env=on(processor)) as server:
        reply = server.chat(QUESTION, logprobs=True, top_logprobs=5, extra_body=extra)
        assert f"the {variant} kernels" in server.log
    answer = [
        SampledToken(token_id(row), [(token_id(n), n.logprob) for n in (row, *row.top_logprobs)])
        for row in reply.choices[0].logprobs.content
    ]
    gap = oracle.gap(qwen, QUESTION, answer)
    print(f"{variant}: the worst error in {len(answer)} tokens' logprobs is {gap:.3f}")
    assert len(answer) == 8
    assert gap < TOLERANCES["bfloat16"]


def test_a_processor_without_dot_products_gets_the_reference_ops():
    script = (
        "import vlm_server.kernels.choice as c; print(c.choose_backend('bfloat16', 'auto').name)"
    )
    name = subprocess.check_output([ARM / "python", "-c", script], env=on("a64fx"), text=True)
    assert name == "the reference ops\n"
