"""Talk to a trained model. Base and CPT models continue your text instead."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch

from model import XiheForCausalLM
from xihe.cli import option, run
from xihe.console import log, printable
from xihe.devices import DEVICE_HELP, choose_device
from xihe.errors import UserError
from xihe.inference.conversation import Conversation
from xihe.inference.sampling import Decoding
from xihe.selection import RoleOptions


@dataclass(kw_only=True)
class Options(Decoding, RoleOptions):
    prompt: str | None = option(None, "print the answer to this, and exit")
    model_path: str | None = option(None, "talk to a Hugging Face model or peft adapter instead: a folder or hub name")
    system: str | None = option(None, "a system turn to open the chat with")
    max_seq_len: int | None = option(None, "context in tokens (default: as trained)", at_least=2, at_most=32768)
    device: str = option("auto", DEVICE_HELP)


def answer(conversation: Conversation, text: str) -> None:
    for piece in conversation.ask(text):
        print(printable(piece), end="", flush=True)
    print(flush=True)
    reply = conversation.last_reply
    if reply and reply.finish == "length":
        cut_by_flag = len(reply.tokens) == conversation.decoding.max_new_tokens
        limit = "--max_new_tokens" if cut_by_flag else f"the context of {conversation.context} is full"
        log(f"[stopped at the limit of {len(reply.tokens)} tokens: {limit}]")


def typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Windows has no readline, and its console edits lines itself
        import readline  # noqa: F401  # gives input() arrow keys and history
    while True:
        try:
            yield input("> ")
        except EOFError:
            log("")
            return


def converse(conversation: Conversation) -> None:
    """Each typed or piped line is one turn."""
    interactive = sys.stdin.isatty()
    if interactive:
        log("/clear forgets the history, Ctrl-C stops an answer, /exit leaves.")
    for line in typed_lines() if interactive else sys.stdin:
        text = line.strip()
        if text in ("/exit", "/quit", "exit", "quit"):
            return
        try:
            if text == "/clear":
                conversation.history.clear()
            elif text:
                answer(conversation, text)
        except (UserError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            log(f"error: {error}" if isinstance(error, UserError) else "\n[stopped]")


def open_conversation(options: Options, device: torch.device) -> tuple[str, Conversation]:
    if not options.model_path:
        saved = options.checkpoint()
        model, facts = saved.load(XiheForCausalLM.from_state).to(device), saved.facts()
        return saved.label, Conversation(model, saved.tokenizer(), options, facts.max_seq_len, facts.chat)
    if options.model_name or options.role or options.peft_method or options.adapter_name:
        raise UserError("--model_path names the whole model. A peft adapter's folder goes there, or in --adapter_path")
    from xihe.hf.models import open_for_chat  # imports transformers

    foreign, tokenizer = open_for_chat(options.model_path, options.adapter_path, device)
    return options.model_path, Conversation(foreign, tokenizer, options, foreign.context, tokenizer.has_template)


def main(options: Options) -> None:
    device = choose_device(options.device)
    label, conversation = open_conversation(options, device)
    if options.system and not conversation.chat:
        raise UserError(f"{label} continues text and has no turns. Leave out --system")
    conversation.system, conversation.context = options.system, options.max_seq_len or conversation.context
    mode = "chat" if conversation.chat else "text continuation"
    log(f"{label} on {device}: {mode}, {conversation.context} tokens of context")
    if options.prompt is None:
        converse(conversation)
    else:
        answer(conversation, options.prompt)


if __name__ == "__main__":
    run(main, Options)
