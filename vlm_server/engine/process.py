"""The engine's own process. It lives until the front end closes the link."""

import contextlib
import gc
import select
import socket
import sys

import torch

from vlm_server.engine import wire
from vlm_server.engine.core import Engine
from vlm_server.families.deployment import Deployment
from vlm_server.kernels.choice import choose_backend
from vlm_server.runner.runner import Runner
from vlm_server.settings.logs import log_to_stderr
from vlm_server.types.errors import StartError
from vlm_server.types.request import Cancel


def main(link: socket.socket) -> None:
    deployment: Deployment = wire.receive(link)
    try:
        backend = choose_backend(deployment.dtype, deployment.cpu_kernels)
        runner = Runner(deployment, backend)
    except Exception as error:  # whatever it is, the front end reports it
        link.sendall(wire.frame(StartError(f"the model did not load: {error}")))
        return
    if backend.has_own_threads:
        torch.set_num_threads(1)  # torch's idle threads would spin on the kernels' cores
    gc.freeze()  # or a collection would walk all of torch in the middle of a step
    link.sendall(wire.frame(None))
    serve(link, Engine(deployment.limits, runner.run))


def serve(link: socket.socket, engine: Engine) -> None:
    scheduler = engine.scheduler
    inbox = select.poll()
    inbox.register(link, select.POLLIN)
    while True:
        while not scheduler.has_work or inbox.poll(0):
            message = wire.receive(link)
            if isinstance(message, Cancel):
                scheduler.remove(message.request_id)
            else:
                scheduler.add(message)
        if progress := engine.step():
            link.sendall(wire.frame(progress))


if __name__ == "__main__":
    log_to_stderr()
    with contextlib.suppress(EOFError, ConnectionError), torch.inference_mode():
        main(socket.socket(fileno=int(sys.argv[1])))
