"""The flags that several commands share."""

from dataclasses import dataclass

from gpt_from_scratch.backend import Device
from xihe.base.flags import REQUIRED, Flags, option


@dataclass(kw_only=True)
class HyphenFlags(Flags):
    @staticmethod
    def spell(name: str) -> str:
        return "--" + name.replace("_", "-")


@dataclass(kw_only=True)
class InputFlags(HyphenFlags):
    input: list[str] = option(REQUIRED, "data files or folders, in any layout that Xihe reads")
    skip_bad_rows: bool = option(False, "skip and count unreadable rows instead of stopping")


@dataclass(kw_only=True)
class DeviceFlags(HyphenFlags):
    device: Device = option("auto", "cpu is NumPy and cuda is CuPy; auto takes CuPy where it works")
    tf32: bool = option(True, "on CuPy, round the inputs of matrix products to TF32, for tensor cores")
