"""Write a GGUF file at a precision, and read it back."""

from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Storage
from gguf import GGUFValueType, LlamaFileType
from torch import Tensor

from xihe.convert.verify import require


class Precision(NamedTuple):
    storage: Storage
    file_type: LlamaFileType
    rounding: float  # the most that a value may move, as a share of its tensor's largest


PRECISIONS = {
    "float32": Precision(Storage.F32, LlamaFileType.ALL_F32, 0),
    "float16": Precision(Storage.F16, LlamaFileType.MOSTLY_F16, 2**-11),
    "bfloat16": Precision(Storage.BF16, LlamaFileType.MOSTLY_BF16, 2**-8),
    "q8_0": Precision(Storage.Q8_0, LlamaFileType.MOSTLY_Q8_0, 1 / 254 + 2**-11),  # half a step; a 16-bit scale
}


def _storage(name: str, tensor: Tensor, wanted: Storage) -> Storage:
    if tensor.ndim == 1 or "ffn_gate_inp" in name:  # small, and a rounded router would choose other experts
        return Storage.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Storage.F16 if tensor.size(-1) % block else wanted  # a row must be whole blocks: 32 values for q8_0


def write(path: Path, metadata: dict[str, Any], tensors: dict[str, Tensor], precision: Precision) -> None:
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    writer.add_file_type(precision.file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in metadata.items():
        if key != "general.architecture":  # llama.cpp wants single integers unsigned
            kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        storage = _storage(name, tensor, precision.storage)
        writer.add_tensor(name, gguf.quantize(tensor.contiguous().numpy(), storage), raw_dtype=storage)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def read_back(
    path: Path, metadata: dict[str, Any], tensors: dict[str, Tensor], precision: Precision
) -> dict[str, Tensor]:
    """The file's tensors in fp32, once it is seen to hold what `write` was given."""
    reader = gguf.GGUFReader(path)
    for key, value in metadata.items():
        wanted = float(np.float32(value)) if isinstance(value, float) else value
        require(key in reader.fields and reader.fields[key].contents() == wanted, f"the file has another {key}")
    stored = {one.name: torch.tensor(gguf.dequantize(one.data, one.tensor_type)) for one in reader.tensors}
    for name, tensor in tensors.items():
        require(name in stored and stored[name].shape == tensor.shape, f"{name} is missing or misshapen")
        limit = precision.rounding * (tensor.abs().max() + 0.01)  # near zero, 16-bit floats have a fixed step
        require(bool((stored[name] - tensor).abs().max() <= limit), f"{name} moved by more than rounding")
    return stored
