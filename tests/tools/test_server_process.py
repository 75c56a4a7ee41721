import signal

import psutil
import pytest

from live import Server, ask, running, wait_for
from rig import settings_for
from vlm_server.tools.server_process import ServerProcess
from vlm_server.types.errors import StartError


def only_new_child(before):
    (child,) = set(psutil.Process().children()) - before
    return child


def test_it_serves_privately_whatever_the_settings_say_and_leaves_nothing(qwen, tmp_path):
    public = {"host": "localhost", "port": 1, "api_key": "theirs", "ssl_certfile": __file__}
    before = set(psutil.Process().children())
    with ServerProcess(settings_for(qwen, **public), log_file=tmp_path / "log") as process:
        server = Server(only_new_child(before), tmp_path / "log", process.wait_until_serving())
        assert server.url.startswith("http://127.0.0.1:")
        for key, status in (process.key, 200), ("theirs", 401):
            assert ask(server, "GET", "/v1/models", {"Authorization": f"Bearer {key}"})[0] == status
        assert "status=401" in server.log
        family = [server.process, *server.process.children(recursive=True)]
        record = process.stop()
    assert (record["signals"], record["exit_code"], record["left_running"]) == (["SIGINT"], 130, [])
    wait_for(lambda: not any(map(running, family)), 30)


def test_a_failure_to_load_is_raised_and_not_printed(tmp_path, capfd):
    with (
        ServerProcess(settings_for(tmp_path)) as process,
        pytest.raises(StartError, match=r"config\.json"),
    ):
        process.wait_until_serving()
    assert capfd.readouterr().err == ""


def test_a_server_that_is_killed_while_starting_is_reported(qwen):
    before = set(psutil.Process().children())
    with ServerProcess(settings_for(qwen)) as process:
        only_new_child(before).send_signal(signal.SIGKILL)
        with pytest.raises(StartError, match="exited with status -9 while starting"):
            process.wait_until_serving()
