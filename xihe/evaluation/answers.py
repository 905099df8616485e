"""Fixed prompts under fixed decoding: what each model says, whether that is right, and whether it stops."""

from collections.abc import Sequence
from statistics import fmean

from xihe.base.console import log, progress_bar
from xihe.base.devices import device_of
from xihe.base.errors import UserError
from xihe.data.chatml import answer_text, as_plain_turns
from xihe.data.formats import format_of
from xihe.data.prompts import PROMPT_LAYOUTS, Prompt, as_prompts, read_prompt
from xihe.data.records import Chat, Turn
from xihe.evaluation.grading import Grader
from xihe.evaluation.task import Entry, Scores, Task, count_fitting, read_entry
from xihe.inference.answer_format import grammar_for
from xihe.inference.batch import Reply, Row, RunningBatch
from xihe.inference.fused import for_decoding
from xihe.inference.generate import as_they_finish
from xihe.inference.grammar import Grammar, grammar_error, without_open_thought
from xihe.inference.sampling import Sampler
from xihe.model import XiheForCausalLM
from xihe.scoring.scorers import normalize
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


def _grammar(entry: Entry, prompts: Sequence[Prompt]) -> Grammar | None:
    """From all of a file's rows, so that --max_samples does not narrow the choice."""
    answers = [text.strip() for one in prompts if one.answer for text in (one.answer.content, *one.also_right)]
    if entry.options.only_reference_answers:
        if not any(answers):
            raise UserError(f"{entry.path} has no answers for --only_reference_answers to allow")
        return grammar_for(entry.tokenizer, allowed_answers=list(filter(None, answers)))
    if allowed := entry.options.answer_format.get("allowed_answers"):
        normalized = set(map(normalize, allowed))
        if missing := [text for text in dict.fromkeys(answers) if normalize(text) not in normalized]:
            log(f"{entry.path}: {len(missing):,} of its answers are not allowed, such as {missing[0]!r:.80}")
    return grammar_for(entry.tokenizer, **entry.options.answer_format)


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
        self.grammar = _grammar(entry, read)
        read = [read[row] for row in entry.subset(len(read))]
        self.hashes = question_hashes([prompt.chat.origin for prompt in read])[:, None]
        self.prompts = [one for one in read if len(self._tokens(one.chat, chat=True)) < entry.max_seq_len]
        self.counts = count_fitting(entry, "prompts", len(read), len(self.prompts), skipped)

    def _tokens(self, prompt: Chat, chat: bool) -> list[int]:
        tokenizer = self.entry.tokenizer
        if chat:
            tokens = tokenizer.chat_prompt(prompt.turns, prompt.tools)
            return without_open_thought(tokenizer, tokens) if self.grammar else tokens
        return tokenizer.text_prompt(prompt.turns[-1].content)

    def _judge(self, prompt: Prompt, reply: Reply, error: str | None) -> Scores:
        stopped = reply.finish == "stop" and not error
        tokens = reply.tokens[:-1] if reply.finish == "stop" else reply.tokens
        text, repeated = self.entry.tokenizer.decode(tokens), repetition(tokens)
        if self.entry.tokenizer.decode(reply.prompt[-4:]).rstrip().endswith("<think>"):  # some templates open it
            text = f"<think>{text}"
        references = [prompt.answer.content, *prompt.also_right] if prompt.answer else []
        grades = self.grader.best_grade(text, references) if self.grader and references else {}
        faults = {"did not stop": not stopped, "repeats itself": repeated > LOOPING, "empty": not text.strip()}
        faults = {"wrong": grades.get("right") is False, f"its grammar failed: {error}": bool(error)} | faults
        turns = as_plain_turns(prompt.chat).turns
        shown = "\n".join(f"{turn.role}: {turn.content}" if len(turns) > 1 else turn.content for turn in turns)
        facts = {"stopped": stopped, "repetition": repeated, "tokens": len(tokens)}
        return {"prompt": shown, "answer": text, **grades, **facts, "failures": [f for f in faults if faults[f]]}

    def _answers(self, model: XiheForCausalLM, chat: bool) -> list[Scores]:
        """Prompts of like length share a batch."""
        options, replies = self.entry.options, [Reply(self._tokens(prompt.chat, chat)) for prompt in self.prompts]
        rows = (
            Row(reply, Sampler(options, constraint=self.grammar.start() if self.grammar else None))
            for reply in sorted(replies, key=lambda reply: len(reply.prompt))
        )
        batch = RunningBatch(for_decoding(model, device_of(model), options.dtype), self.entry.tokenizer.stop_ids)
        finished, errors = as_they_finish(batch, rows, options.batch_size or 32), {}
        for row in progress_bar(iterable=finished, total=len(replies), desc="answering", unit=" answers"):
            if error := grammar_error(row):
                errors[id(row.reply)] = error
        if errors:
            log(f"{len(errors):,} answer(s) were cut off, since their grammar failed: {next(iter(errors.values()))}")
        return list(map(self._judge, self.prompts, replies, [errors.get(id(reply)) for reply in replies]))

    def score(self, model: XiheForCausalLM, chat: bool) -> Scores:
        answers = self._answers(model, chat)
        means = {"stop_rate": "stopped", "repetition_rate": "repetition", "mean_length": "tokens"}
        scores: Scores = {name: fmean(answer[key] for answer in answers) for name, key in means.items()}
        if self.grader and (graded := [answer for answer in answers if "reference" in answer]):
            scores |= self.grader.summarize(graded)
        return scores | {"failure_rate": fmean(bool(answer["failures"]) for answer in answers), "answers": answers}
