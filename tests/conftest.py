import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# With PyQt installed too, qtpy would prefer it in the subprocesses of the tests.
os.environ.setdefault("QT_API", "pyside6")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run each file on one worker, and all widget tests on one, because windows share the display's focus."""
    for item in items:
        group = "plugin" if item.path.parent.name == "plugin" else f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
