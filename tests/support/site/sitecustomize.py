"""Python imports this as it starts, if its folder is on the path. See `tests.support.startup`."""

import os
from importlib import import_module

for name in os.environ.get("PLAIT_TEST_STARTUP", "").split():
    import_module(name).start()
