"""The flags that several commands share."""

from dataclasses import dataclass

from gpt_from_scratch.backend import Device
from xihe.base.flags import REQUIRED, Flags, option
from xihe.data.options import ReadOptions


@dataclass(kw_only=True)
class HyphenFlags(Flags):
    @staticmethod
    def spell(name: str) -> str:
        return "--" + name.replace("_", "-")


@dataclass(kw_only=True)
class DataFlags(HyphenFlags, ReadOptions):
    data_path: list[str] = option(REQUIRED, "data files or folders, in any layout that Xihe reads", alias="input")


@dataclass(kw_only=True)
class DeviceFlags(HyphenFlags):
    device: Device = option("auto", "cpu is NumPy and cuda is CuPy; auto takes CuPy where it works")
    tf32: bool = option(True, "on CuPy, round the inputs of matrix multiplications to TF32, for tensor cores")

    def tunes_allocator(self) -> bool:
        """Sampling frees and reallocates its arrays too.

        --device is ignored, because what `auto` means is known only after CuPy is imported.
        """
        return True
