"""The same jobs done with transformers and trl. Each takes our script's flags and allocator, and logs as it does."""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or trl would report each run
