"""Print a checkpoint's answer to a prompt."""

from dataclasses import dataclass

from gpt_from_scratch.chats import encode_prompt, parse_prompt
from gpt_from_scratch.generate import AnswerFlags, answer, load_model
from gpt_from_scratch.tokenizer import UNK
from xihe.base.cli import run
from xihe.base.console import log, printable
from xihe.base.flags import REQUIRED, option


@dataclass(kw_only=True)
class Options(AnswerFlags):
    prompt: str = option(REQUIRED, "a question, or a chat whose lines begin with 用户： and 助手：")


def main(options: Options) -> None:
    model, tokenizer = load_model(options)
    turns = parse_prompt(options.prompt)
    tokens = encode_prompt(tokenizer, turns)
    if UNK in tokens:
        log(f"The tokenizer does not know {tokens.count(UNK)} of the prompt's characters")
    if len(tokens) > model.config.seq_len:
        log(f"The prompt has {len(tokens)} tokens, and the model reads only the last {model.config.seq_len}")
    text, stopped = answer(model, tokenizer, turns, options)
    print(printable(text))
    if not stopped:
        log(f"Cut off at --max-new-tokens {options.max_new_tokens}")


if __name__ == "__main__":
    run(main, Options)
