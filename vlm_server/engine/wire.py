"""Messages between our own processes, over socket pairs that no one else has."""

import pickle
import select
import socket
from typing import Any

HEADER = 8


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(HEADER) + body


def send(link: socket.socket, message: object) -> None:
    link.sendall(frame(message))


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
