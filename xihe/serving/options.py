"""The server's flags. Those that choose weights name the default model; those for decoding are a request's defaults."""

from dataclasses import dataclass

from xihe.base.devices import DEVICE_HELP
from xihe.base.flags import option
from xihe.inference.products import DTYPE_HELP, DecodingDType
from xihe.inference.sampling import Decoding
from xihe.store.find import RoleOptions

KEY_VARIABLE = "XIHE_API_KEY"  # not a flag, which other users of the machine could read


@dataclass(kw_only=True)
class ServingOptions(Decoding, RoleOptions):
    host: str = option("127.0.0.1", f"address to listen on; any but a loopback one needs a key in {KEY_VARIABLE}")
    port: int = option(8000, "0 takes any free one", at_least=0, at_most=65535)
    max_seq_len: int | None = option(None, "context of every model (default: as trained)", at_least=2, at_most=32768)
    max_batch: int = option(32, "answers decoded at once", at_least=1)
    max_queue: int = option(128, "further requests that may wait", at_least=0)
    max_models: int = option(2, "models kept in memory", at_least=1)
    max_request_bytes: int = option(1_000_000, "largest request body", at_least=1)
    device: str = option("auto", DEVICE_HELP)
    dtype: DecodingDType = option("auto", DTYPE_HELP)
