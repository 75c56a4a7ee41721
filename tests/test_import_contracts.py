"""Plants forbidden imports in a copy of the source, and checks that `lint-imports` reports each."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LINKED = "api", "encoders", "kernels", "text_decoder"  # reached through links in vlm_server/
# By contract: a module within vlm_server, and an import that it may not have.
PLANTS = {
    "layers": [
        ("engine.planted", "vlm_server.api.http.app"),
        ("encoders.planted", "vlm_server.settings.settings"),
        ("text_decoder.planted", "vlm_server.encoders.config"),
        ("kernels.planted", "vlm_server.text_decoder.config"),
        ("kernels.cpu.planted", "vlm_server.types.errors"),
    ],
    "no-torch": [
        ("api.cli.serve", "torch"),
        ("api.cluster.planted", "torch"),
        ("api.http.planted", "torch"),
        ("engine.core", "torch"),
        ("families.planted", "torch"),
        ("llm.planted", "torch"),
        ("planning.planted", "torch"),
        # The modules above import these.
        ("encoders.config", "torch"),
        ("kernels.specs", "torch"),
        ("text_decoder.config", "torch"),
    ],
    "client": [
        ("api.client.planted", "fastapi"),
        ("api.client.planted", "vlm_server.tools.sse"),
        ("api.client.planted", "vlm_server.engine.ipc"),
        ("api.client.planted", "vlm_server.api.cli.values"),
    ],
    "no-transformers": [
        (f"{folder}.planted", "transformers")
        for folder in (*LINKED, "kernels.cpu", "families", "runner", "tools")
    ],
}


@pytest.fixture
def copy(tmp_path):
    built = shutil.ignore_patterns("__pycache__", "*.so", "native")
    for folder in "vlm_server", *LINKED:
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=built)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    assert all((tmp_path / "vlm_server" / name).resolve() == tmp_path / name for name in LINKED)
    return tmp_path


def lint(folder, *flags):
    """Returns the exit status, and the output on one line."""
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache", *flags]
    environment = os.environ | {"PYTHONPATH": str(folder), "COLUMNS": "1000"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def test_every_contract_has_plants_and_is_kept_without_them(copy):
    config = tomllib.loads((copy / "pyproject.toml").read_text())
    assert {each["id"] for each in config["tool"]["importlinter"]["contracts"]} == PLANTS.keys()
    status, output = lint(copy)
    assert status == 0, output


@pytest.mark.parametrize("contract", PLANTS)
def test_each_forbidden_import_breaks_its_contract(copy, contract):
    for module, imported in PLANTS[contract]:
        with (copy / "vlm_server" / f"{module.replace('.', '/')}.py").open("a") as source:
            source.write(f"import {imported}\n")
    status, output = lint(copy, "--contract", contract)
    assert status == 1
    assert "0 kept, 1 broken" in output
    missed = [plant for plant in PLANTS[contract] if "{} -> {} (".format(*plant) not in output]
    assert not missed, output


def test_the_linter_sees_every_module():
    """It skips a folder without __init__.py, unless pyproject.toml names it as a root."""
    files = (file for top in ("vlm_server", *LINKED) for file in (ROOT / top).rglob("*.py"))
    folders = {file.parent.resolve() for file in files}
    assert {each for each in folders if not (each / "__init__.py").exists()} == {ROOT / "kernels"}
