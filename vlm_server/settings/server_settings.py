"""The HTTP server's settings: its address, who may call it, and its limits."""

import os
from typing import Annotated, Literal, Self

from pydantic import Field, FilePath, PositiveInt, field_validator, model_validator
from pydantic_settings import NoDecode

from vlm_server.settings import access, container
from vlm_server.settings.keys import SettingsGroup
from vlm_server.settings.values import InHome, WithUnit

MAX_DEFAULT_QUEUED_BYTES = 2 << 30


class ServerSettings(SettingsGroup):
    host: str = "127.0.0.1"
    """Address that the HTTP server listens on."""
    port: int = Field(8000, ge=0, le=65535)
    """Port that the HTTP server listens on. 0 picks a free port."""
    api_key: Annotated[str | list[str] | None, NoDecode] = Field(
        default_factory=lambda: os.environ.get("VLLM_API_KEY") or None,
        exclude=True,
        repr=False,
        validate_default=True,
    )
    """One or more API keys; requests must send one as a bearer token. By default VLLM_API_KEY."""
    allowed_origins: list[str] = Field([])
    """Origins whose web pages may call the API (CORS), or * for all. By default only the server's
    own origin."""
    allowed_hosts: Annotated[list[str], NoDecode] = Field([])
    """Host header values that clients may use to reach this server through a proxy or DNS, as NAME
    or NAME:PORT, or * for any."""
    ssl_certfile: Annotated[FilePath | None, InHome] = None
    """PEM file with the server's certificate chain. Setting it turns on TLS."""
    ssl_keyfile: Annotated[FilePath | None, InHome] = None
    """PEM file with the TLS private key, if the certificate file does not contain it."""
    ssl_ca_certs: Annotated[FilePath | None, InHome] = None
    """PEM file with the certificate authorities that client certificates are checked against."""
    ssl_cert_reqs: int = Field(0, ge=0, le=2)
    """Whether clients need a TLS certificate: 0 for no, 1 for optional, 2 for required."""

    max_num_queued_reqs: PositiveInt = 1024
    """Maximum number of requests, waiting or running. Further requests get HTTP 503."""
    max_queued_bytes: Annotated[PositiveInt, WithUnit] | None = None
    """Maximum memory, in bytes, that all waiting and running requests may hold. By default an
    eighth of the machine's or container's memory, up to 2 GiB."""
    client_timeout: float = Field(60.0, ge=1, le=86_400)
    """Seconds that a client may stall while sending a request or reading a response."""
    engine_timeout: float = Field(60.0, ge=2, le=86_400)
    """Watchdog timeout: seconds that a rank may be silent, or a step overdue, before the server
    treats the engine as hung and stops."""
    shutdown_timeout: float = Field(30.0, ge=0, le=86_400)
    """Seconds that open requests get to finish after SIGTERM."""
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] = "info"
    """Log level of the HTTP server. warning and above leave out the line for each request."""

    @property
    def queued_bytes(self) -> int:
        return self.max_queued_bytes or min(MAX_DEFAULT_QUEUED_BYTES, container.memory_bytes() // 8)

    @property
    def api_keys(self) -> list[str]:
        return [self.api_key] if isinstance(self.api_key, str) else self.api_key or []

    _parse_api_key = field_validator("api_key", mode="before")(access.parse_api_keys)
    _parse_hosts = field_validator("allowed_hosts", mode="before")(access.parse_hosts)
    _parse_origins = field_validator("allowed_origins", mode="before")(access.parse_origins)

    @model_validator(mode="after")
    def _has_certificate(self) -> Self:
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise ValueError("the other ssl settings need ssl_certfile")
        return self
