"""Messages between our own processes, over socket pairs that no one else has."""

import pickle
import select
import socket
from types import SimpleNamespace
from typing import Any

HEADER = 8


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(HEADER) + body


def send(link: socket.socket, message: object) -> None:
    """Large arrays are sent from their own memory, since a copy would hold the GIL."""
    parts: list[Any] = []
    writer: Any = SimpleNamespace(write=parts.append)
    pickle.dump(message, writer, pickle.HIGHEST_PROTOCOL)
    first, *rest = (pickle.PickleBuffer(part).raw() for part in parts)
    link.sendall((len(first) + sum(map(len, rest))).to_bytes(HEADER) + first)
    for part in rest:
        link.sendall(part)


def readable(link: socket.socket, seconds: float) -> bool:
    waiting = select.poll()
    waiting.register(link, select.POLLIN)
    return bool(waiting.poll(seconds * 1000))


def receive(link: socket.socket) -> Any:
    return pickle.loads(_exactly(link, int.from_bytes(_exactly(link, HEADER))))


def _exactly(link: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    missing = memoryview(data)
    while missing:
        if not (count := link.recv_into(missing)):
            raise EOFError
        missing = missing[count:]
    return data
