"""Ask a checkpoint each chat's last question, and count the answers that are exactly right."""

from dataclasses import dataclass

from gpt_from_scratch.chats import read_chats
from gpt_from_scratch.flags import DataFlags
from gpt_from_scratch.generate import AnswerFlags, answer, load_model
from xihe.base.cli import run
from xihe.base.console import printable
from xihe.base.flags import option


@dataclass(kw_only=True)
class Options(AnswerFlags, DataFlags):
    max_docs: int | None = option(None, "score only the first N chats", at_least=1)
    show: int = option(5, "wrong answers to print", at_least=0)


def main(options: Options) -> None:
    model, tokenizer = load_model(options)
    chats = read_chats(options, options.max_docs, with_held_back=True)
    wrong, stopped = [], 0
    for chat in chats:
        last = max(index for index, turn in enumerate(chat.turns) if turn.role == "assistant")
        reply = answer(model, tokenizer, chat.turns[:last], options)
        stopped += reply.stopped
        if not reply.stopped or reply.text != chat.turns[last].content:
            wrong.append(f"wrong: {chat.turns[last - 1].content} -> {reply.text}")
    for line in wrong[: options.show]:
        print(printable(line))
    right = len(chats) - len(wrong)
    print(f"{right:,} of {len(chats):,} exactly right ({right / len(chats):.1%}); {stopped:,} stopped at <eos>")


if __name__ == "__main__":
    run(main, Options)
