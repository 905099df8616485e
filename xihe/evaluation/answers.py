"""Fixed prompts under fixed decoding: what each model says, whether that is right, and whether it stops."""

from collections.abc import Sequence
from statistics import fmean

from xihe.base.console import log, progress_bar
from xihe.base.devices import device_of
from xihe.data.chatml import answer_text, as_plain_turns
from xihe.data.formats import format_of
from xihe.data.prompts import PROMPT_LAYOUTS, Prompt, as_prompts, read_prompt
from xihe.data.records import Chat, Turn
from xihe.evaluation.grading import Grader
from xihe.evaluation.task import Entry, Scores, Task, count_fitting, read_entry
from xihe.inference.batch import Reply, Row, RunningBatch
from xihe.inference.fused import for_decoding
from xihe.inference.generate import as_they_finish
from xihe.inference.sampling import Sampler
from xihe.model import XiheForCausalLM
from xihe.store.seen import question_hashes

N_GRAM = 4
LOOPING = 0.3  # an answer with more repetition than this is marked as a failure


def repetition(tokens: Sequence[int]) -> float:
    """The share of an answer's 4-grams that came earlier in it."""
    grams = [tuple(tokens[at : at + N_GRAM]) for at in range(len(tokens) - N_GRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def _as_text(prompt: Prompt) -> Prompt:
    """A reference's tool calls are compared as text. Its reasoning is not compared."""
    if not (answer := prompt.answer):
        return prompt
    return prompt._replace(answer=Turn("assistant", answer_text("", answer.content, answer.calls)))


class Answers(Task):
    """A chat model gets each prompt in its template; any other continues the last question as plain text."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        by_line = all(format_of(path) == "text" for path in entry.files)
        rows, skipped = read_entry(entry, PROMPT_LAYOUTS, lambda value: as_prompts(read_prompt(value), by_line))
        read = [_as_text(prompt) for row in rows for prompt in row]
        references = [prompt.answer.content for prompt in read if prompt.answer]
        self.grader = Grader(references) if references else None
        if read and not references and not by_line:
            log(f"{entry.path} has no answers to score. Name a column with --question_fields and --answer_field")
        read = [read[row] for row in entry.subset(len(read))]
        self.hashes = question_hashes([prompt.chat.origin for prompt in read])[:, None]
        self.prompts = [one for one in read if len(self._tokens(one.chat, chat=True)) < entry.max_seq_len]
        self.counts = count_fitting(entry, "prompts", len(read), len(self.prompts), skipped)

    def _tokens(self, prompt: Chat, chat: bool) -> list[int]:
        tokenizer = self.entry.tokenizer
        if chat:
            return tokenizer.chat_prompt(prompt.turns, prompt.tools)
        return tokenizer.text_prompt(prompt.turns[-1].content)

    def _judge(self, prompt: Prompt, reply: Reply) -> Scores:
        stopped = reply.finish == "stop"
        tokens = reply.tokens[:-1] if stopped else reply.tokens
        text, repeated = self.entry.tokenizer.decode(tokens), repetition(tokens)
        if self.entry.tokenizer.decode(reply.prompt[-4:]).rstrip().endswith("<think>"):  # some templates open it
            text = f"<think>{text}"
        references = [prompt.answer.content, *prompt.also_right] if prompt.answer else []
        grades = self.grader.best_grade(text, references) if self.grader and references else {}
        faults = {"did not stop": not stopped, "repeats itself": repeated > LOOPING, "empty": not text.strip()}
        faults = {"wrong": grades.get("right") is False} | faults
        turns = as_plain_turns(prompt.chat).turns
        shown = "\n".join(f"{turn.role}: {turn.content}" if len(turns) > 1 else turn.content for turn in turns)
        facts = {"stopped": stopped, "repetition": repeated, "tokens": len(tokens)}
        return {"prompt": shown, "answer": text, **grades, **facts, "failures": [f for f in faults if faults[f]]}

    def _replies(self, model: XiheForCausalLM, chat: bool) -> list[Reply]:
        """Prompts of like length share a batch."""
        options, replies = self.entry.options, [Reply(self._tokens(prompt.chat, chat)) for prompt in self.prompts]
        rows = (Row(reply, Sampler(options)) for reply in sorted(replies, key=lambda reply: len(reply.prompt)))
        batch = RunningBatch(for_decoding(model, device_of(model), options.dtype), self.entry.tokenizer.stop_ids)
        finished = as_they_finish(batch, rows, options.batch_size or 32)
        for _ in progress_bar(iterable=finished, total=len(replies), desc="answering", unit=" answers"):
            pass
        return replies

    def score(self, model: XiheForCausalLM, chat: bool) -> Scores:
        answers = list(map(self._judge, self.prompts, self._replies(model, chat)))
        means = {"stop_rate": "stopped", "repetition_rate": "repetition", "mean_length": "tokens"}
        scores: Scores = {name: fmean(answer[key] for answer in answers) for name, key in means.items()}
        if self.grader and (graded := [answer for answer in answers if "reference" in answer]):
            scores |= self.grader.summarize(graded)
        return scores | {"failure_rate": fmean(bool(answer["failures"]) for answer in answers), "answers": answers}
