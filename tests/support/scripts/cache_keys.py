"""Prints, as JSON, the names under which Triton would cache Hopper's kernels, met in the given order.

Run as `python -m support.scripts.cache_keys BUCKET...`, in a process that does not interpret.
"""

import json
import sys

from briskmoe.specs import ARCHITECTURES
from support.scripts.tuning_compile import GPT_OSS, launches

if __name__ == "__main__":
    calls = (launches(GPT_OSS, None, int(bucket), ARCHITECTURES["sm_90"]) for bucket in sys.argv[1:])
    print(
        json.dumps(
            {launch.variant.key: launch.variant._cache_entry().key for call in calls for launch in call}
        )
    )
