"""The settings that say how messages and media become a prompt."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import DirectoryPath, Field, ValidationInfo, field_validator

from vlm_server.settings.keys import SettingsGroup
from vlm_server.settings.media import MediaIoOptions, MediaLimits, ProcessorOptions
from vlm_server.settings.values import InHome, Names


class PromptSettings(SettingsGroup):
    chat_template: str | None = None
    """Jinja file with the chat template, or the template's text. By default the model's."""
    default_chat_template_kwargs: dict[str, Any] = Field({})
    """Variables for the chat template, as JSON, where a request does not set them. Example:
    {"enable_thinking": false}."""
    allowed_special_tokens: Names = Field([])
    """Special tokens that users may type in messages, such as the box tokens of a grounding model.
    All others stay plain text."""

    limit_mm_per_prompt: MediaLimits = MediaLimits()
    """Maximum number of images and videos in one request, as JSON. Each page of a PDF counts as an
    image. By default {"image": 100, "video": 4}."""
    language_model_only: bool = False
    """Serve only text. The vision encoder is not loaded, and images and videos are refused."""
    media_io_kwargs: MediaIoOptions = MediaIoOptions()
    """How videos are sampled, as JSON. Example: {"video": {"num_frames": 16}}. Its keys are those
    of --mm-processor-kwargs, which overrides it."""
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    """Image and video preprocessing options, such as max_pixels and fps, as JSON. They set the
    defaults and the upper limits for requests."""
    allowed_media_domains: Names = Field([])
    """Hosts that media URLs may point to, which may be private ones. By default any public host is
    allowed."""
    allowed_local_media_path: Annotated[DirectoryPath | None, InHome] = None
    """Folder that file: URLs may read media from. By default file: URLs are refused."""

    @field_validator("chat_template", mode="before")
    @classmethod
    def _template_text(cls, value: Any) -> Any:
        """Reads the file here, so that `plan` checks it and replicas on other machines have it."""
        is_text = isinstance(value, str) and any(mark in value for mark in ("{{", "{%", "\n"))
        if is_text or not isinstance(value, str | Path):
            return value
        try:
            text = Path(value).expanduser().read_text("utf-8-sig")
        except UnicodeError:
            raise ValueError(f"{value} is not UTF-8; save it as UTF-8") from None
        except OSError as error:
            raise ValueError(
                f"cannot read {str(value)!r}: {error.strerror}. Give a Jinja file, or leave the "
                "setting out to use the model's own template"
            ) from None
        if "{{" not in text and "{%" not in text:
            raise ValueError(f"{value} holds no Jinja template")
        if re.match(r'\s*\{\s*"', text):
            raise ValueError(f"{value} is JSON; save its chat_template as a Jinja file")
        return text

    @field_validator("default_chat_template_kwargs")
    @classmethod
    def _only_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if taken := variables.keys() & {"messages", "tools", "add_generation_prompt"}:
            raise ValueError(f"{min(taken)} comes from each request")
        return variables

    @field_validator("mm_processor_kwargs")
    @classmethod
    def _with_media_io(cls, options: ProcessorOptions, info: ValidationInfo) -> ProcessorOptions:
        media_io: MediaIoOptions | None = info.data.get("media_io_kwargs")
        return media_io.under(options) if media_io else options
