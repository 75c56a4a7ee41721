"""Reads server-sent events, the format in which OpenAI's API streams."""

from collections.abc import AsyncIterable, AsyncIterator, Iterator

DONE = b"[DONE]"  # the data of the last event in a chat or completions stream
EVENT_ENDS = b"\n\n", b"\n\r\n", b"\r\r"  # an empty line, after a line that ends in LF, CRLF or CR


async def complete_events(blocks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Regroups a stream's bytes into runs of whole events. An unfinished last event is dropped."""
    pending = b""
    async for block in blocks:
        pending += block
        ends = (at + len(end) for end in EVENT_ENDS if (at := pending.rfind(end)) >= 0)
        if length := max(ends, default=0):
            yield pending[:length]
            pending = pending[length:]


def event_data(events: bytes) -> Iterator[bytes]:
    """Yields the data of each whole event that has any. Comments and other fields are skipped."""
    lines: list[bytes] = []
    for line in events.splitlines():
        if line.startswith(b"data:"):
            lines.append(line.removeprefix(b"data:").removeprefix(b" "))
        elif not line:
            if data := b"\n".join(lines):
                yield data
            lines.clear()
