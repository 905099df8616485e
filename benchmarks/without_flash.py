"""Run a script, or a module after -m, with the attention kernels of a T4 or of Windows."""

import runpy
import sys

import torch

if __name__ == "__main__":
    torch.backends.cuda.enable_flash_sdp(False)
    is_module = sys.argv[1] == "-m"
    del sys.argv[: 1 + is_module]
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
