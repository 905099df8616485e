"""NumPy or CuPy. They share an interface, so the rest of the package calls either one `xp`."""

import importlib
import os
from types import ModuleType
from typing import Any, Literal, TypeAlias

import numpy as np

from xihe.base.console import log
from xihe.base.errors import UserError

Array: TypeAlias = Any  # a numpy.ndarray or a cupy.ndarray
Device: TypeAlias = Literal["auto", "cpu", "cuda"]


def choose_backend(device: Device, tf32: bool = True) -> ModuleType:
    if device == "cpu":
        return np
    os.environ["CUPY_TF32"] = "1" if tf32 else "0"  # CuPy reads it once, at its first matrix multiplication
    try:
        cupy = importlib.import_module("cupy")
        ones = cupy.ones((2, 2), dtype="float32")
        float((ones @ ones).sum())  # needs the driver, the compiler and cuBLAS, where an allocation needs the first
    except Exception as error:  # each of those fails with an error of its own
        if device == "cuda":
            raise UserError(
                f"--device cuda needs an NVIDIA GPU and CuPy ({error}).\n"
                "Install it with `python -m pip install cupy-cuda12x`, or use --device cpu"
            ) from None
        if not isinstance(error, ModuleNotFoundError):
            log(f"Using the CPU, since CuPy does not work here: {error}")
        return np
    return cupy


def backend_of(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else importlib.import_module("cupy")


def to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()
