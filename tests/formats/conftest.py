import os

import pytest


@pytest.fixture(autouse=True)
def isolate_network_settings(monkeypatch):
    """No test may use the machine's proxy or cloud credentials."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
