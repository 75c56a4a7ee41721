import signal

import pytest

from vlm_server.prompt.media.failures import refusing
from vlm_server.prompt.workers import WorkerPool
from vlm_server.types.errors import EngineError, RequestError


@pytest.mark.parametrize(
    ("number", "failure"), [(signal.SIGKILL, EngineError), (signal.SIGSEGV, RequestError)]
)
def test_a_crash_is_the_files_fault_and_a_kill_is_not(number, failure):
    workers = WorkerPool()
    with pytest.raises(failure), refusing("part"):
        workers.call(lambda: None, signal.raise_signal, number)
    assert workers.call(lambda: None, abs, -1) == 1
    workers.close()
