import platform
import subprocess
import sys

import pytest

FREE_AND_RELEASE = """
import psutil
from prep.core.memory import release_memory

release_memory()
kept = [b"x" * 50_000 for _ in range(2000)][::20]
before = psutil.Process().memory_info().rss
release_memory()
print(before - psutil.Process().memory_info().rss)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc has malloc_trim.")
def test_memory_that_was_freed_between_live_objects_returns_to_the_system():
    assert int(subprocess.check_output([sys.executable, "-c", FREE_AND_RELEASE])) > 80e6
