"""Have a model answer each question several times, and write its best and worst answer as a pair for dpo.py."""

from collections import Counter
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

from xihe.api import LoadOptions
from xihe.base.cli import run
from xihe.base.console import progress_bar
from xihe.base.errors import UserError
from xihe.base.files import fingerprint
from xihe.base.flags import option
from xihe.data.batch import in_batches
from xihe.data.journal import Journal
from xihe.data.messages import parse_chat
from xihe.data.options import DataOptions
from xihe.data.questions import read_questions
from xihe.data.records import Chat, Turn
from xihe.inference.batch import RunningBatch
from xihe.inference.sampling import Decoding
from xihe.objectives.grpo import group_rewards
from xihe.objectives.rollouts import encode_questions, sample_groups
from xihe.scoring.rewards import Reward, RewardOptions

QUESTIONS_AT_ONCE = 16


@dataclass(kw_only=True)
class Options(RewardOptions, DataOptions, LoadOptions):
    needs_answers = False

    output_path: Path = option(Path("data/pairs.jsonl"), "JSONL file to write or continue")
    max_samples: int | None = option(None, "ask only the first N distinct questions", at_least=1)
    num_generations: int = option(8, "answers to each question", at_least=2, at_most=1024)
    max_new_tokens: int = option(128, "longest answer; one that is cut off is in no pair", at_least=1)
    temperature: float = option(1.0, "of the answers", above=0)
    seed: int = option(42, "for the answers", at_least=0, below=2**63)


def key_of(question: Chat) -> str:
    return fingerprint(question.as_row())


def best_and_worst(answers: list[tuple[float, str]]) -> tuple[str, dict[str, Any]]:
    """From a question's finished answers and their rewards: its outcome, and the two sides of a pair if it has one."""
    if len(answers) < 2:
        return "cut off", {}
    (best, chosen), (worst, rejected) = max(answers, key=itemgetter(0)), min(answers, key=itemgetter(0))
    if best == worst:
        return "all right" if best > 0 else "all wrong", {}
    sides = {"chosen": chosen, "rejected": rejected}
    return "paired", {side: [Turn("assistant", text).as_message()] for side, text in sides.items()}


def main(options: Options) -> Path:
    by_file = read_questions(options.data_path, options, options.has_own_reward)
    distinct = {key_of(one.chat): one for file in by_file for one in file}
    keys = list(distinct)[: options.max_samples]
    reward, model = Reward(options, [distinct[key] for key in keys]), options.load(keep_module=False)
    if not model.is_chat:
        raise UserError(f"{model.name} continues text, and dpo.py needs a chat model's answers")
    encoded = encode_questions(
        [distinct[key] for key in keys], model.tokenizer, True, model.context - options.max_new_tokens
    )
    prompts = {key: prompt for key, prompt in zip(keys, encoded, strict=True) if prompt}
    decoding = Decoding(max_new_tokens=options.max_new_tokens, temperature=options.temperature, top_p=1)
    settings = fingerprint(vars(decoding), options.num_generations, options.seed, reward.fingerprint)
    how = {"settings": settings, "reward": reward.fingerprint}

    pairs, notes = Journal.with_notes(options.output_path, {"model": model.name})
    with pairs.lock():
        # A question that gave no pair is asked again only with other settings.
        noted = [
            note for note in notes.read_notes(pairs) if note["outcome"] == "paired" or note["settings"] == settings
        ]
        if any(note["reward"] != reward.fingerprint for note in noted):
            raise UserError(f"{pairs.path} holds pairs that were ranked by another reward. Name a new file")
        outcomes = {note["question"]: note["outcome"] for note in noted}
        outcomes |= {key_of(parse_chat(row | {"messages": row["prompt"]})): "paired" for row in pairs.read()}
        batch = RunningBatch(model.module, model.tokenizer.stop_ids)
        waiting = in_batches([key for key in prompts if key not in outcomes], QUESTIONS_AT_ONCE)
        for some in progress_bar(iterable=waiting, desc="answering", unit=" batches"):
            asked, seeds = [prompts[key] for key in some], [[options.seed, int(key, 16)] for key in some]
            groups = sample_groups(batch, asked, seeds, decoding, options.num_generations)
            rewards, rows = group_rewards(reward, model.tokenizer, asked, groups)[0], []
            for key, group, earned in zip(some, groups, rewards, strict=True):
                texts = [model.tokenizer.decode(one.tokens).strip() if one.finish == "stop" else "" for one in group]
                outcomes[key], sides = best_and_worst([pair for pair in zip(earned, texts, strict=True) if pair[1]])
                rows += [distinct[key].chat.as_row("prompt") | sides] if sides else []
            pairs.append(*rows)
            notes.append(*({"question": key, "outcome": outcomes[key], **how} for key in some))

    counts = Counter(outcomes[key] for key in prompts)
    others = ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in ("all right", "all wrong", "cut off"))
    if not counts["paired"]:
        raise UserError(f"no question had both a better and a worse answer ({others}). Try a higher --num_generations")
    print(
        f"{options.output_path} holds pairs for {counts['paired']:,} of {len(prompts):,} questions. The rest: {others}"
    )
    return options.output_path


if __name__ == "__main__":
    run(main, Options)
