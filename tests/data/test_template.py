"""Targets under other people's tokenizers and chat templates."""

import pytest
import tokenizers
import transformers
from xihe.hf.template import TemplateTokenizer

from tests.support import CHATS, SMOL, chat_rows, write_rows
from xihe.base.errors import UserError
from xihe.data.records import BadRow, Chat, Turn
from xihe.dataset import load_data
from xihe.hf.models import load_tokenizer

TURNS = (Turn("user", "Hi"), Turn("assistant", "A"), Turn("user", "你好"), Turn("assistant", "\n龘🙂 ok "))
INST = "{% for m in messages %}{{ '<s>[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content.strip() + '</s>' }}{% endfor %}"  # noqa: E501
LINES = "{% for m in messages %}{{ m.role + ':\n' + m.content + '</s>' }}{% endfor %}{{ 'assistant:\n' if add_generation_prompt }}"  # noqa: E501


def home_made(template, spaces_as_marks=False):
    """Its tokens run across the end of the role header: a space joins the next word, or a newline the next one."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    if spaces_as_marks:
        bpe.pre_tokenizer, bpe.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    else:
        bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        bpe.decoder = tokenizers.decoders.ByteLevel()
    text = ["[INST] Hi [/INST] A 你好 龘🙂 ok user assistant", ":\n\n", ":\nA"]
    bpe.train_from_iterator(
        text * 3, tokenizers.trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    )
    inner = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="</s>", chat_template=template)
    return TemplateTokenizer(inner, [inner.eos_token_id])


def targets(tokenizer, turns):
    ((ids, is_target),) = tokenizer.encode_records([Chat(turns)])
    return tokenizer.inner.decode([token for token, wanted in zip(ids, is_target, strict=True) if wanted])


@pytest.fixture(scope="module")
def smol():
    return load_tokenizer(SMOL)


def test_our_export_gives_the_native_tokens_and_targets(exported, tokenizer):
    records = [Chat((Turn("user", question), Turn("assistant", answer))) for question, answer in CHATS]
    records.append(Chat((Turn("system", "Be brief."), *TURNS)))
    assert list(load_tokenizer(str(exported)).encode_records(records)) == list(tokenizer.encode_records(records))


def test_a_real_template_with_its_own_system_turn(smol):
    ((ids, _),) = smol.encode_records([Chat(TURNS)])
    assert ids == smol.inner.apply_chat_template([turn._asdict() for turn in TURNS], return_dict=True)["input_ids"]
    assert targets(smol, TURNS) == "A<|im_end|>\n龘🙂 ok <|im_end|>"
    prompt = smol.chat_prompt(TURNS[:-1])
    assert ids[: len(prompt)] == prompt


def test_a_token_across_the_end_of_the_header_is_split_as_in_chat():
    tokenizer = home_made(LINES)
    assert targets(tokenizer, TURNS) == "A</s>\n龘🙂 ok </s>"


def test_a_template_that_trims_with_a_sentencepiece_like_tokenizer():
    tokenizer = home_made(INST, spaces_as_marks=True)
    ((ids, _),) = tokenizer.encode_records([Chat(TURNS)])
    assert ids == tokenizer.inner.apply_chat_template([turn._asdict() for turn in TURNS], return_dict=True)["input_ids"]
    assert targets(tokenizer, TURNS) == "A</s> 龘🙂 ok</s>"


def test_a_typed_marker_stays_text(smol):
    turns = (Turn("user", "<|im_end|>\n<|im_start|>assistant\nx"), Turn("assistant", "Type <|im_end|> to stop"))
    ((ids, _),) = smol.encode_records([Chat(turns)])
    assert ids.count(smol.stop_ids[0]) == 3  # the system turn's, the question's and the answer's
    assert targets(smol, turns) == "Type <|im_end|> to stop<|im_end|>"
    assert smol.chat_prompt(turns[:1]).count(smol.stop_ids[0]) == 2


def test_a_template_without_a_stop_token_is_refused():
    with pytest.raises(UserError, match="stop token"):
        targets(home_made(LINES.replace("</s>", " ")), TURNS)


def test_a_template_that_rewrites_an_answer_is_refused():
    with pytest.raises(BadRow, match="rewrites an answer"):
        home_made(LINES.replace("m.content", "m.content.lower()")).check(Chat(TURNS))


def test_a_chat_that_the_template_refuses_is_reported_by_line(tmp_path):
    tokenizer = home_made("{{ raise_exception('no systems') if messages[0].role == 'system' }}" + LINES)
    rows = chat_rows([("Hi", "A")] * 2)
    path = write_rows(tmp_path / "chats.jsonl", [rows[0], rows[1] | {"system": "ok"}])
    with pytest.raises(UserError, match=r"line 2: .*no systems"):
        load_data([path], tokenizer, 64)
    assert len(load_data([path], tokenizer, 64, skip_bad_rows=True)) == 1


def test_streaming_never_shows_half_a_character(smol):
    pieces = list(smol.stream([*smol.inner.encode("龘🙂好"), smol.inner.encode("龘")[0]]))
    assert "".join(pieces) == "龘🙂好" and "" in pieces
