"""Every Python process that a test starts runs this first, since conftest.py puts this folder on PYTHONPATH."""

import pretend
import warm_python

warm_python.delegate()
pretend.install()
