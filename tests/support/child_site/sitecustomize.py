"""Hides two libraries from the processes that tests start. Only tests in pytest's own process use them.

diffusers imports both wherever they are installed, which takes seconds and fills a run's log with their warnings.
"""

import sys

sys.modules.update(torchao=None, bitsandbytes=None)
