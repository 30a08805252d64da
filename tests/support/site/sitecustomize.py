"""Every Python process that a test starts runs this first, since conftest.py puts this folder on PYTHONPATH."""

import gc

import pretend
import warm_python

gc.set_threshold(50_000)  # At the default of 700, collecting takes a fifth of the time of an import.
warm_python.delegate()
pretend.install()
