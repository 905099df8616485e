"""Talk to a trained model. Base and CPT models continue your text instead."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from xihe.api import Conversation, CutOffWarning, LoadOptions
from xihe.base.cli import run
from xihe.base.console import log, printable
from xihe.base.devices import device_of
from xihe.base.errors import UserError
from xihe.base.flags import option
from xihe.inference.answer_format import AnswerFormat, grammar_for
from xihe.inference.sampling import Decoding
from xihe.store.artifact import IMPORTED
from xihe.store.find import saved_files


@dataclass(kw_only=True)
class Options(AnswerFormat, Decoding, LoadOptions):
    prompt: str | None = option(None, "print the answer to this, and exit")
    system: str | None = option(None, "a system turn to open the chat with")


def answer(conversation: Conversation, text: str) -> str:
    pieces = []
    with warnings.catch_warnings(action="ignore", category=CutOffWarning):  # it is said below, after the line ends
        for piece in conversation.stream(text):
            print(printable(piece), end="", flush=True)
            pieces.append(piece)
    print(flush=True)
    reply = conversation.last_reply
    if conversation.last_error:
        log(f"[stopped, since the grammar failed: {conversation.last_error}]")
    elif reply and reply.finish == "length":
        cut_by_flag = len(reply.tokens) == conversation.decoding.max_new_tokens
        limit = "--max_new_tokens" if cut_by_flag else f"the context of {conversation.model.context} is full"
        log(f"[stopped at the limit of {len(reply.tokens)} tokens: {limit}]")
    return "".join(pieces)


def breaks_its_format(conversation: Conversation) -> bool:
    """Whether the last answer is only the start of what the schema or the list asks for."""
    reply = conversation.last_reply
    return bool(conversation.grammar and reply and (conversation.last_error or reply.finish == "length"))


def typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Windows has no readline, and its console edits lines itself
        import readline  # noqa: F401  # gives input() arrow keys and history
    while True:
        try:
            yield input("> ")
        except EOFError:
            log("")
            return


def converse(conversation: Conversation) -> int:
    """Each typed or piped line is one turn. Returns how many answers to piped lines break their format."""
    interactive, broken = sys.stdin.isatty(), 0
    if interactive:
        log("/clear forgets the history, Ctrl-C stops an answer, /exit leaves.")
    for line in typed_lines() if interactive else sys.stdin:
        text = line.strip()
        if text in ("/exit", "/quit", "exit", "quit"):
            break
        try:
            if text == "/clear":
                conversation.history.clear()
            elif text:
                answer(conversation, text)
                broken += not interactive and breaks_its_format(conversation)
        except (UserError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            log(f"error: {error}" if isinstance(error, UserError) else "\n[stopped]")
    return broken


def main(options: Options) -> str | None:
    answer_format = options.answer_format  # a file that cannot be read is refused before the model is loaded
    model = options.load(keep_module=False)
    conversation = Conversation(model, options, options.system, grammar=grammar_for(model.tokenizer, **answer_format))
    mode = "chat" if model.is_chat else "text continuation"
    log(f"{model.name} on {device_of(model.module)}: {mode}, {model.context} tokens of context")
    was_chosen = options.role or options.peft_method or options.adapter_path or options.model_path
    if not was_chosen and model.name.endswith(f"-{IMPORTED}") and len(saved := saved_files(options.save_dir)) > 1:
        log(f"These are the untuned weights. --role chooses among: {', '.join(saved)}")
    said = None if options.prompt is None else answer(conversation, options.prompt)
    if broken := converse(conversation) if said is None else breaks_its_format(conversation):
        raise UserError(f"{broken:d} answer(s) were cut off, and do not have the form that was asked for")
    return said


if __name__ == "__main__":
    run(main, Options)
