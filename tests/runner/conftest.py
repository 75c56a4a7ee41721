"""Fixtures for the tests of Trainium."""

import pytest

import trainium


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return trainium.write_wide_qwen(tmp_path_factory.mktemp("wide"))


@pytest.fixture
def sdk(monkeypatch):
    return trainium.use_fake_sdk(monkeypatch)
