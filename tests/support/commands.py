"""Runs a command in this process, which saves the seconds that its imports take."""

import importlib

from vlm_server.api.cli import flags, main


def run_in_process(*words):
    arguments = main.parse([str(word) for word in words])
    command = importlib.import_module(f"vlm_server.api.cli.{arguments.command}")
    command.run(flags.read_settings(arguments), arguments)
