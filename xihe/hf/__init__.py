"""Other people's models, through transformers and peft."""

import logging

# On some CPUs it asks for an inference kernel that models.py never lets it use.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
