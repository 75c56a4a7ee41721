import json

import pytest
import torch

from commands import run_in_process
from vlm_server.tools.verify.probe import probe
from vlm_server.types.errors import StartError


@pytest.fixture
def verify(capsys):
    """Runs the command and returns its report. The command must fail only if a check does."""

    def verify(*words):
        failure = None
        try:
            run_in_process("verify", *words, "--json")
        except StartError as error:
            failure = str(error)
        report = json.loads(capsys.readouterr().out)
        assert report["passed"] == (failure is None)
        assert (report["first_divergence"] or "") in (failure or "")
        report["checks"] = {check["name"]: check for check in report["checks"]}
        report["failed"] = [name for name, one in report["checks"].items() if not one["passed"]]
        return report

    return verify


@pytest.fixture
def probe_here(monkeypatch):
    """Runs the probe in the test's process, which saves the start of another."""
    monkeypatch.setattr(
        "vlm_server.tools.verify.run.probe_on_ranks",
        lambda deployment, forced_answers: probe(deployment, 0, "", forced_answers),
    )
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
