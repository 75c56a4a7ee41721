"""The checkpoint's chat template, in the environment that such templates are written for."""

import json
import secrets
from datetime import datetime
from functools import partial
from typing import NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vlm_server.families.checkpoint import Checkpoint
from vlm_server.prompt.messages import Chat, Message
from vlm_server.prompt.tokenizer import GuardedTokenizer
from vlm_server.types.errors import RequestError, StartError


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, tokenizer: GuardedTokenizer) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self._tokenizer = tokenizer
        self._tokens = {key: tokenizer.trust(t) for key, t in checkpoint.named_tokens().items()}
        self.source = checkpoint.chat_template() or ""
        try:
            self._template = environment.from_string(tokenizer.trust(self.source))
        except jinja2.TemplateSyntaxError as error:
            raise StartError(f"line {error.lineno} of the chat template: {error}") from error
        # Many take only one form of content, and drop or garble the other without a word.
        self._takes_strings = self._shows("probe")
        self._takes_parts = self._shows([{"type": "text", "text": "probe"}])

    def render(self, messages: list[Message], chat: Chat) -> str:
        """`messages` are the chat's, normalised and with their media as template parts."""
        if not self.source:
            raise RequestError("the model has no chat template; use /v1/completions", chat.param)
        if not chat.continue_final_message:
            return self._render(list(map(self._adapted, messages)), chat)
        *earlier, last = map(self._adapted, messages)
        mark = secrets.token_hex(12)
        marked = last["content"] + (
            mark if isinstance(last["content"], str) else [{"type": "text", "text": mark}]
        )
        text, found, _ = self._render([*earlier, last | {"content": marked}], chat).partition(mark)
        if not found:
            raise RequestError("the chat template leaves the last message out", chat.param)
        return text

    def _render(self, messages: list[Message], chat: Chat) -> str:
        ours = {"messages": messages, "add_generation_prompt": chat.add_generation_prompt}
        try:
            return self._template.render(
                chat.template_variables | self._tokens | ours | {"tools": chat.tools}
            )
        except Exception as error:  # a template is a program, run on the user's data
            cause = self._tokenizer.plain(str(error))[:200]
            raise RequestError(
                f"the chat template does not take them: {cause}", chat.param
            ) from error

    def _adapted(self, message: Message) -> Message:
        content = message["content"]
        if isinstance(content, str):
            parts = [{"type": "text", "text": content}]
            return message if self._takes_strings else message | {"content": parts}
        texts = (part.get("text", "") for part in content)
        return message if self._takes_parts else message | {"content": "\n".join(texts)}

    def _shows(self, content: object) -> bool:
        try:
            text = self._render([{"role": "user", "content": content}], Chat([]))
        except RequestError:
            return False
        return "probe" in text and "'probe'" not in text


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
