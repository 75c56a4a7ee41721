"""The failures that reach a user. Each message names the cause."""


class StartError(Exception):
    """The model cannot be served with these files and settings."""


class EngineError(Exception):
    """The engine has stopped, through no fault of the request."""


class RequestError(ValueError):
    """The request is invalid, or has failed without affecting other requests.

    To keep user data out of the log, the message is logged without its quoted parts and only up to
    its first colon. So format user text with `!r`, and put a library's message after a colon.
    """

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param and not code else message)
        self.param = param
        self.code = code
