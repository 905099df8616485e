"""Fixed prompts under fixed decoding: what each model says, whether it stops, and how much it repeats itself."""

from collections.abc import Sequence
from statistics import fmean

from xihe.base.console import progress_bar
from xihe.data.batch import in_batches
from xihe.data.formats import format_of
from xihe.data.layouts import PROMPT_LAYOUTS, parse_prompts
from xihe.data.records import Chat
from xihe.evaluation.task import Entry, Scores, Task, count_fitting, read_entry
from xihe.inference.generate import Reply, generate
from xihe.model import XiheForCausalLM
from xihe.store.seen import question_hashes

N_GRAM = 4
LOOPING = 0.3  # an answer with more repetition than this is marked as a failure


def repetition(tokens: Sequence[int]) -> float:
    """The share of an answer's 4-grams that came earlier in it."""
    grams = [tuple(tokens[at : at + N_GRAM]) for at in range(len(tokens) - N_GRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


class Answers(Task):
    """A chat model gets each prompt in its template; any other continues the last question as plain text."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        by_line = all(format_of(path) == "text" for path in entry.files)
        rows, skipped = read_entry(entry, PROMPT_LAYOUTS, lambda value: parse_prompts(value, by_line))
        read = [prompt for row in rows for prompt in row]
        self.hashes = question_hashes([prompt.origin for prompt in read])[:, None]
        self.prompts = [prompt for prompt in read if len(self._tokens(prompt, chat=True)) < entry.max_seq_len]
        self.counts = count_fitting(entry, "prompts", len(read), len(self.prompts), skipped)

    def _tokens(self, prompt: Chat, chat: bool) -> list[int]:
        tokenizer = self.entry.tokenizer
        return tokenizer.chat_prompt(prompt.turns) if chat else tokenizer.text_prompt(prompt.turns[-1].content)

    def _judge(self, prompt: Chat, reply: Reply) -> Scores:
        stopped = reply.finish == "stop"
        tokens = reply.tokens[:-1] if stopped else reply.tokens
        text, repeated = self.entry.tokenizer.decode(tokens), repetition(tokens)
        faults = {"did not stop": not stopped, "repeats itself": repeated > LOOPING, "empty": not text.strip()}
        shown = [f"{role}: {content}" if len(prompt.turns) > 1 else content for role, content in prompt.turns]
        facts = {"stopped": stopped, "repetition": repeated, "tokens": len(tokens)}
        return {"prompt": "\n".join(shown), "answer": text, **facts, "failures": [f for f in faults if faults[f]]}

    def score(self, model: XiheForCausalLM, chat: bool) -> Scores:
        options, replies = self.entry.options, []
        for rows in progress_bar(iterable=in_batches(range(len(self.prompts)), options.batch_size), desc="answering"):
            prompts = [self._tokens(self.prompts[row], chat) for row in rows]
            replies += generate(model, prompts, options, self.entry.tokenizer.stop_ids)
        answers = list(map(self._judge, self.prompts, replies))
        means = {"stop_rate": "stopped", "repetition_rate": "repetition", "mean_length": "tokens"}
        rates = {name: fmean(answer[key] for answer in answers) for name, key in means.items()}
        return rates | {"failure_rate": fmean(bool(answer["failures"]) for answer in answers), "answers": answers}
