import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import train_tokenizer
from tests.support import document_rows, write_rows
from xihe.base.errors import UserError
from xihe.convert.tokenizer import write_tokenizer
from xihe.data.layouts import parse_record
from xihe.data.reader import read_records
from xihe.data.tokenizer import BUILT_IN, CONTROL_TOKENS, Tokenizer


@given(st.lists(st.text() | st.sampled_from([*CONTROL_TOKENS, *train_tokenizer.MARKUP, "<|reserved_0|>"])))
def test_any_text_survives_and_yields_no_control_token(tokenizer, parts):
    ids = tokenizer.encode("".join(parts))
    assert tokenizer.decode(ids) == "".join(parts)
    assert all(index >= len(train_tokenizer.SPECIAL) for index in ids)


def test_a_stream_shows_whole_characters_only(tokenizer):
    ids = tokenizer.encode("龘🙂好")
    assert len(ids) > 3
    assert [piece for piece in tokenizer.stream(ids) if piece] == ["龘", "🙂", "好"]
    assert {tokenizer.decode(ids[:cut]) for cut in range(len(ids))} == {"", "龘", "龘🙂"}


def test_tool_and_thinking_tokens_are_single_and_survive_skipping_special_ones(tokenizer):
    stock = tokenizers.Tokenizer.from_file(str(BUILT_IN / "tokenizer.json"))
    for token in ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"):
        (index,) = tokenizer.encode(token)
        assert stock.decode([index, tokenizer.special["<|im_end|>"]], skip_special_tokens=True) == token


def test_the_built_in_vocabulary_never_changes(tokenizer):
    assert (tokenizer.vocab_size, tokenizer.fingerprint) == (6400, "1c79270c28e87b0d")


def test_the_built_in_folder_has_the_present_chat_template(tokenizer, tmp_path):
    write_tokenizer(tokenizer, tmp_path)
    name = "tokenizer_config.json"
    assert json.loads((tmp_path / name).read_bytes()) == json.loads((BUILT_IN / name).read_bytes())


@pytest.mark.parametrize(("name", "goal"), [("alpaca_zh_demo.json", 3.4), ("alpaca_en_demo.json", 3.1)])
def test_unseen_chats_compress_well(tokenizer, real_data, name, goal):
    texts = [turn.content for chat in read_records(real_data / "sft" / name, parse_record) for turn in chat.turns]
    assert sum(len(text.encode()) for text in texts) / sum(map(len, tokenizer.encode_many(texts))) >= goal


def test_a_trained_tokenizer_has_the_size_asked_for_and_is_never_overwritten(tmp_path):
    rows = [*document_rows(50), {"messages": [{"content": "\n\n\n" * 200}]}]
    options = train_tokenizer.Options(
        data_path=[write_rows(tmp_path / "a.jsonl", rows)], output_path=tmp_path / "t", vocab_size=290
    )
    train_tokenizer.main(options)
    trained = Tokenizer.load(tmp_path / "t")
    assert trained.vocab_size == 290
    assert trained.decode(trained.encode("unseen 龘")) == "unseen 龘"
    assert len(trained.encode("\n\n")) == 2
    with pytest.raises(UserError, match="already holds"):
        train_tokenizer.main(options)


def test_training_a_tokenizer_names_a_bad_row_or_too_little_text(tmp_path):
    path = tmp_path / "a.jsonl"
    options = train_tokenizer.Options(data_path=[write_rows(path, document_rows(3))], output_path=tmp_path / "t")
    with pytest.raises(UserError, match="yields only"):
        train_tokenizer.main(options)
    path.write_text('{"text": "a"}\n{"text": "b')
    with pytest.raises(UserError, match="line 2"):
        train_tokenizer.main(options)


def test_a_tokenizer_without_the_markers_is_refused(tokenizer, tmp_path):
    (tmp_path / "tokenizer.json").write_text(tokenizer.definition.replace("<|im_end|>", "</s>"), encoding="utf-8")
    with pytest.raises(UserError, match=r"lacks the special tokens <\|im_end\|>"):
        Tokenizer.load(tmp_path)
