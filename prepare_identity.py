"""Write chats, or preference pairs, that teach a model its name and its maker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from xihe.base.cli import run
from xihe.base.errors import UserError
from xihe.base.files import write_jsonl
from xihe.base.flags import Flags, option
from xihe.data.formats import read_rows
from xihe.data.records import as_messages
from xihe.starter.identity import Exchange, identity_exchanges

SOURCE = "xihe identity templates (model-written)"


@dataclass(kw_only=True)
class Options(Flags):
    variant: Literal["dense", "moe"] = option("dense", "what the model says of its structure; ends the file's name")
    format: Literal["sft", "dpo"] = option("sft", "chats, or chosen and rejected pairs")
    repeat: int = option(1, "copies of each row", at_least=1, at_most=1000)
    model_name: str = option("Xihe", "what the model calls itself")
    maker: str | None = option(None, "who it says trained it (default: the Xihe project)")
    output_path: Path | None = option(None, "before the variant is added (default: data/<format>_identity.jsonl)")


def as_row(exchange: Exchange, format: str) -> dict[str, Any]:
    chat = as_messages(exchange.question, exchange.answer)
    if format == "sft":
        return {"conversations": chat, "source": SOURCE}
    return {"chosen": chat, "rejected": as_messages(exchange.question, exchange.wrong_answer), "source": SOURCE}


def main(options: Options) -> Path:
    if not options.model_name.strip():
        raise UserError("--model_name is empty")
    path = options.output_path or Path(f"data/{options.format}_identity.jsonl")
    if path.suffix.lower() not in (".jsonl", ".json"):
        raise UserError(f"--output_path must name a .jsonl file, not {path}")
    path = path.with_stem(f"{path.stem.removesuffix(f'_{options.variant}')}_{options.variant}")
    if path.exists() and not all(
        isinstance(r.value, dict) and r.value.get("source") == SOURCE for r in read_rows(path)
    ):
        raise UserError(f"{path} holds rows that this command did not write. Choose another --output_path")
    exchanges = identity_exchanges(options.model_name, options.maker, moe=options.variant == "moe")
    rows = [as_row(exchange, options.format) for exchange in exchanges] * options.repeat
    write_jsonl(path, rows)
    print(f"Wrote {len(rows):,} rows to {path}")
    return path


if __name__ == "__main__":
    run(main, Options)
