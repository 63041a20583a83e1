"""Reading the output of nccl-tests' ``all_reduce_perf``. docs/links.md gives the rules.

``text`` and ``json_report`` turn a file into runs, and ``measurement`` makes one link of those.
``options`` says which runs do not time what a training job does.
"""

from .json_report import is_report, read_reports
from .measurement import measurement
from .text import read_log

__all__ = ["is_report", "measurement", "read_log", "read_reports"]
