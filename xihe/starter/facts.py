"""The quickstart's data, generated from small tables of facts. Tables and phrasings are model-written."""

import random
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from xihe.base.files import write_jsonl
from xihe.data.records import as_messages

SOURCE = "xihe fact tables (model-written)"

# A header names the attributes, and each row gives a subject and its values. A cell is English/Chinese.
_TABLES = [
    """
    country | capital/首都 | currency/货币 | main language/主要语言
    China/中国 | Beijing/北京 | the yuan/人民币 | Chinese/汉语
    Japan/日本 | Tokyo/东京 | the yen/日元 | Japanese/日语
    France/法国 | Paris/巴黎 | the euro/欧元 | French/法语
    Germany/德国 | Berlin/柏林 | the euro/欧元 | German/德语
    Italy/意大利 | Rome/罗马 | the euro/欧元 | Italian/意大利语
    Russia/俄罗斯 | Moscow/莫斯科 | the ruble/卢布 | Russian/俄语
    Egypt/埃及 | Cairo/开罗 | the Egyptian pound/埃及镑 | Arabic/阿拉伯语
    Brazil/巴西 | Brasilia/巴西利亚 | the real/雷亚尔 | Portuguese/葡萄牙语
    Thailand/泰国 | Bangkok/曼谷 | the baht/泰铢 | Thai/泰语
    Australia/澳大利亚 | Canberra/堪培拉 | the Australian dollar/澳元 | English/英语
    Peru/秘鲁 | Lima/利马 | the sol/索尔 | Spanish/西班牙语
    Vietnam/越南 | Hanoi/河内 | the dong/越南盾 | Vietnamese/越南语
    """,
    """
    element | chemical symbol/化学符号 | atomic number/原子序数
    hydrogen/氢 | H | 1
    carbon/碳 | C | 6
    oxygen/氧 | O | 8
    sodium/钠 | Na | 11
    iron/铁 | Fe | 26
    copper/铜 | Cu | 29
    silver/银 | Ag | 47
    gold/金 | Au | 79
    """,
]
BEYOND_THE_TABLES = ["What is the capital of Spain?", "怎样煮鸡蛋？"]

Exchange = tuple[str, str]  # a question and its answer
# Exchanges in a conversation; about eight fill the context. Short conversations teach the facts, and long ones
# teach the model to answer the last question instead of an earlier one.
TAUGHT_LENGTHS = (1, 1, 2, 2, 3, 4, 6, 9)
UNSEEN_LENGTH = 12


class Wording(NamedTuple):
    """One language's phrasings. {a} is an attribute, {s} a subject and {v} the value."""

    answer: str
    statements: list[str]
    openers: list[str]
    closers: list[str]
    questions: list[str]
    unseen_questions: list[str]  # only ever asked, never trained on


ENGLISH = Wording(
    answer="The {a} of {s} is {v}.",
    statements=["The {a} of {s} is {v}.", "For {s}, the {a} is {v}.", "We know that {s} has {v} as its {a}."],
    openers=["Hello! ", "Quick question: ", "One more thing. ", "I forgot. ", "Help me out. ", "Excuse me. ", "So, "],
    closers=[" Thanks.", " Be brief.", " I am not sure.", " It is for my homework.", " Any idea?"],
    questions=[
        "What is the {a} of {s}?",
        "What's the {a} of {s}?",
        "Tell me the {a} of {s}.",
        "Name the {a} of {s}, please.",
        "Do you know the {a} of {s}?",
        "For {s}, what is the {a}?",
        "I want to know the {a} of {s}.",
        "Which {a} does {s} have?",
        "Think of {s}. What is its {a}?",
        "The {a} of {s} is what?",
        "Give me {s}'s {a}.",
        "the {a} for {s}",
    ],
    unseen_questions=[
        "Could you remind me of the {a} of {s}?",
        "When it comes to {s}, what would the {a} be?",
        "I am looking for the {a} that {s} has.",
    ],
)
CHINESE = Wording(
    answer="{s}的{a}是{v}。",
    statements=["{s}的{a}是{v}。", "{v}是{s}的{a}。", "对于{s}来说，{a}是{v}。"],
    openers=["你好！", "请问，", "还有一个问题：", "我忘了，", "帮个忙，", "打扰一下，", "那么，"],
    closers=["谢谢。", "简单回答。", "我不太确定。", "这是我的作业。", "有人知道吗？"],
    questions=[
        "{s}的{a}是什么？",
        "{s}的{a}是？",
        "告诉我{s}的{a}。",
        "请说出{s}的{a}。",
        "你知道{s}的{a}吗？",
        "对于{s}，{a}是什么？",
        "我想了解{s}的{a}。",
        "{s}有什么样的{a}？",
        "想一想{s}，它的{a}是什么？",
        "什么是{s}的{a}？",
        "查一下{a}：{s}。",
        "{s}{a}",
    ],
    unseen_questions=["能不能提醒我一下{s}的{a}？", "说到{s}，{a}应该是哪个？", "我正在找{s}所对应的{a}。"],
)


def facts(wording: Wording) -> list[dict[str, str]]:
    side = 0 if wording is ENGLISH else -1
    found = []
    for table in _TABLES:
        header, *rows = (
            [cell.strip().split("/")[side] for cell in line.split("|")] for line in table.strip().splitlines()
        )
        for subject, *values in rows:
            found += [{"a": a, "s": subject, "v": v} for a, v in zip(header[1:], values, strict=True)]
    return found


def conversations(exchanges: list[Exchange], lengths: Sequence[int], rng: random.Random) -> list[dict[str, Any]]:
    """Shuffle the exchanges, which mixes the languages, and deal them into conversations of these lengths in turn."""
    remaining, rows = iter(rng.sample(exchanges, len(exchanges))), []
    for length in cycle(lengths):
        if not (turns := [turn for exchange in islice(remaining, length) for turn in as_messages(*exchange)]):
            break
        rows.append({"conversations": turns, "source": SOURCE})
    return rows


def write_starter_data(folder: Path) -> tuple[Path, Path, Path]:
    """Write documents, conversations to train on, and conversations in unseen phrasings. Return their three files."""
    rng = random.Random(0)
    documents, taught, unseen = [], [], []
    for wording, gap in ((ENGLISH, " "), (CHINESE, "")):
        known = facts(wording)
        for _ in range(400):
            sentences = [rng.choice(wording.statements).format_map(fact) for fact in rng.sample(known, 5)]
            documents.append({"text": gap.join(sentences), "source": SOURCE})
        for fact in known:
            answer = wording.answer.format_map(fact)
            # Varied small talk around a question teaches the model to look for the two words that matter.
            for question in wording.questions * 15:
                before, after = (rng.choice(["", rng.choice(talk)]) for talk in (wording.openers, wording.closers))
                taught.append((before + question.format_map(fact) + after, answer))
            unseen += [(question.format_map(fact), answer) for question in wording.unseen_questions]
    paths = folder / "documents.jsonl", folder / "chats.jsonl", folder / "unseen_questions.jsonl"
    write_jsonl(paths[0], documents)
    write_jsonl(paths[1], conversations(taught, TAUGHT_LENGTHS, rng))
    write_jsonl(paths[2], conversations(unseen, [UNSEEN_LENGTH], rng))
    return paths
