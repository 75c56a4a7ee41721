import os
import re

import pytest

from live import run
from vlm_server.api.cli import flags, main
from vlm_server.settings.settings import Settings


def help_of(capsys, *words):
    with pytest.raises(SystemExit) as leaving:
        main.parse([*words, "--help"])
    assert not leaving.value.code
    return capsys.readouterr().out


def test_serve_lists_every_setting_under_a_heading(capsys):
    sections = dict(re.findall(r"^(\S.*):\n((?: .*\n)+)", help_of(capsys, "serve"), re.MULTILINE))
    assert set(flags.GROUPS.values()) <= sections.keys()
    grouped = "".join(sections[title] for title in flags.GROUPS.values())
    assert all(f"  {flags.flag(name)}" in grouped for name in Settings.model_fields)
    assert "--port" in sections["the server"]


@pytest.mark.parametrize("command", main.COMMANDS)
def test_each_command_is_listed_and_has_help(capsys, command):
    assert f"\n  {command} " in help_of(capsys)
    text = help_of(capsys, command)
    assert "--model" in text
    assert ("--block-size" in text) != (command in main.WITH_BRIEF_HELP)


@pytest.mark.parametrize("command", [None, *main.COMMANDS])
def test_help_imports_nothing_slow(command):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = run(*filter(None, [command, "--help"]), env=environment)
    imported = set(re.findall(r"\| +(\S+)\n", result.stderr))
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "fastapi", "openai", "PIL", "rich"}
    assert command or "pydantic" not in imported
