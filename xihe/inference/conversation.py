"""A conversation that always fits the model's context."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from xihe.data.records import Turn
from xihe.errors import UserError
from xihe.inference.generate import Reply, decode_steps, within_context
from xihe.inference.sampling import Decoding
from xihe.interfaces import Decoder
from xihe.tokenizer import AnyTokenizer


@dataclass
class Conversation:
    model: Decoder
    tokenizer: AnyTokenizer
    decoding: Decoding
    context: int  # tokens for prompt and answer together
    chat: bool = True  # False: continue each text on its own, with no template and no history
    system: str | None = None
    history: list[Turn] = field(default_factory=list)
    last_reply: Reply | None = None

    def prompt_for(self, text: str) -> list[int]:
        """Forget the oldest exchanges until the answer has room. The system turn and the question always stay."""
        if not self.chat:
            return self.tokenizer.text_prompt(text)
        room = min(self.decoding.max_new_tokens, self.context // 2)
        system = [Turn("system", self.system)] if self.system else []
        for start in range(0, len(self.history) + 1, 2):
            prompt = self.tokenizer.chat_prompt([*system, *self.history[start:], Turn("user", text)])
            if len(prompt) + room <= self.context:
                break
        if len(prompt) < self.context:  # a question that will be refused must not cost the history
            del self.history[:start]
        return prompt

    def ask(self, text: str) -> Iterator[str]:
        """Stream the answer in whole characters. An exchange enters the history once it is complete."""
        try:
            f"{self.system}{text}".encode()
        except UnicodeEncodeError:
            raise UserError("the prompt is not valid UTF-8") from None
        prompt = self.prompt_for(text)
        decoding = within_context(self.decoding, prompt, self.context)
        reply = self.last_reply = Reply(prompt)
        steps = decode_steps(self.model, [reply], decoding, self.tokenizer.stop_ids)
        yield from self.tokenizer.stream(reply.tokens[-1] for _ in steps)
        if self.chat:
            self.history += [Turn("user", text), Turn("assistant", "".join(self.tokenizer.stream(reply.tokens)))]
