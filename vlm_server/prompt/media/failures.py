"""Turns errors from loading or decoding media into a RequestError that names the content part."""

import contextlib
import importlib.util
from collections.abc import Iterator

from vlm_server.prompt.workers import WorkerError
from vlm_server.types.errors import EngineError, RequestError


class MediaError(ValueError):
    """A refusal of a file. Its message is shown to the user, and quotes none of the file."""


@contextlib.contextmanager
def refusing(param: str, what: str = "it") -> Iterator[None]:
    """Raises the block's errors as RequestError. `what` is the message's subject: "the image"."""
    try:
        yield
    except (RequestError, EngineError):
        raise
    except MediaError as error:
        raise RequestError(str(error), param) from None
    except WorkerError as error:
        raise RequestError(f"{what} {error}", param) from None
    except MemoryError:
        raise RequestError(f"{what} is too large for the server's free memory", param) from None
    except Exception as error:  # a damaged file can make a decoder raise nearly anything
        cause = str(getattr(error, "strerror", None) or error).strip().partition("\n")[0]
        # Cut the message before any repr of the bytes or the object that the decoder failed on.
        cause = cause.partition("b'")[0].partition('b"')[0].partition("<")[0].rstrip(" (:")
        raise RequestError(
            f"{what} cannot be read: {cause[:120] or 'it is damaged'}", param
        ) from error


def require_extra(extra: str, module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise MediaError(f"this needs vlm-server's '{extra}' extra, which is not installed")
