"""Serve a folder's models through OpenAI's API, with a chat page.

Every role and adapter in --save_dir is a model. --model_name, --role and the adapter flags choose the one that the
name `xihe` stands for. The decoding flags apply where a request gives no value of its own.
"""

from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.devices import choose_device
from xihe.serving.access import key_for
from xihe.serving.options import ServingOptions as Options


def main(options: Options) -> None:
    key, device = key_for(options.host), choose_device(options.device)
    from xihe.serving.server import Server  # imports fastapi and uvicorn

    server = Server(options, key, lambda served: served.load(device, options.dtype))
    log(f"Serving {options.save_dir} on {device}, {'with' if key else 'without'} a key. xihe is {server.default.name}.")
    log("The chat page is at this address, and the API under its /v1. Ctrl-C stops the server.")
    print(server.url, flush=True)
    server.serve_until_stopped()


if __name__ == "__main__":
    run(main, Options)
