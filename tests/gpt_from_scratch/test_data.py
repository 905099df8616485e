import json

import numpy as np
import pytest

from gpt_from_scratch import prepare_data
from gpt_from_scratch.chats import encode_chat, encode_prompt, parse_prompt, single_turn_chat
from gpt_from_scratch.corpus import read_corpus, read_tokenizer
from gpt_from_scratch.tokenizer import BOS, EOS, UNK, Tokenizer, train_tokenizer
from gpt_from_scratch.windows import Windows
from tests.support import CHATS, REPO
from xihe.base.errors import UserError
from xihe.data.records import Chat, Turn

TEXT = "用户：助手：\n机器学习，机器学习 the cat the cat 2024 2024 <eos> 好龘🙂"
TURNS = (Turn("user", "机器"), Turn("assistant", "好"), Turn("user", "<eos>"), Turn("assistant", "\n学习"))


@pytest.fixture(params=["char", "subword"])
def small_tokenizer(request):
    return train_tokenizer([TEXT], 200, request.param)


def test_text_round_trips_and_a_typed_special_token_stays_text(small_tokenizer):
    ids = small_tokenizer.encode(TEXT)
    assert small_tokenizer.decode(ids) == TEXT and EOS not in ids
    assert small_tokenizer.encode("鑫") == [UNK]


def test_subwords_join_words_and_never_digits():
    tokenizer = train_tokenizer([TEXT], 200, "subword")
    assert [tokenizer.tokens[index] for index in tokenizer.encode("机器学习 cat20")] == ["机器学习", " cat", "2", "0"]
    assert len(train_tokenizer([TEXT], 20, "char")) == 20
    with pytest.raises(UserError, match="no room for subwords"):
        train_tokenizer([TEXT], 20, "subword")


def test_the_targets_are_each_answer_and_its_eos(small_tokenizer):
    windows = Windows(prepare_data.encode_split([Chat(TURNS)], small_tokenizer, assistant_loss_only=True), 64)
    batch = windows.batch(windows.starts)
    assert small_tokenizer.decode(batch.targets[batch.supervised]) == "好<eos>\n学习<eos>"
    assert small_tokenizer.decode(batch.tokens[0]).startswith("<bos>用户：机器\n助手：好<eos>\n用户：")


@pytest.mark.parametrize(
    ("answers_only", "wanted"), [(True, "学习<eos>"), (False, "用户：机器\n助手：\n用户：机器\n助手：学习<eos>")]
)
def test_a_marked_answer_is_never_a_target(small_tokenizer, answers_only, wanted):
    question = Turn("user", "机器")
    turns = (question, Turn("assistant", "好", context_only=True), question, Turn("assistant", "学习"))
    split = prepare_data.encode_split([Chat(turns)], small_tokenizer, answers_only)
    assert small_tokenizer.decode(split.tokens[split.mask == 1]) == wanted


def test_a_prompt_has_the_tokens_of_training(small_tokenizer):
    tokens, _ = encode_chat(small_tokenizer, [*TURNS[:3], Turn("assistant", "")])
    for prompt in ("用户：机器\n助手：好\n用户：<eos>\n助手：", "机器\n助手：好\n用户：<eos>"):
        assert encode_prompt(small_tokenizer, parse_prompt(prompt)) == tokens[:-1]


def test_every_window_has_a_target_and_every_target_a_window(prepare):
    corpus = read_corpus(prepare([("长" * 100, "好"), ("问", "答" * 70), *CHATS], assistant_loss_only=True, val_frac=0))
    windows = Windows(corpus.train, 32)
    batch = windows.batch(windows.starts)
    assert batch.supervised.any(axis=1).all()
    indices = windows.starts[:, None] + np.arange(32) + 1
    assert set(indices[batch.supervised]) == set(np.flatnonzero(corpus.train.mask))
    assert not batch.positions[batch.tokens == BOS].any() and not batch.positions[:, 0].any()


def test_without_the_flag_every_token_but_bos_is_a_target(prepare):
    tokens, mask = read_corpus(prepare(CHATS, val_frac=0, max_docs=3)).train
    assert tokens[mask == 0].tolist() == [BOS] * 3


def test_repeats_never_reach_validation():
    repeated = [single_turn_chat(f"seed {n}", "a") for n in range(30)] * 3
    branches = [single_turn_chat(f"question {n}", answer) for n in range(100) for answer in "ab"]
    train, val = prepare_data.split_chats(repeated + branches, 0.3)
    assert not {chat.origin for chat in train} & {chat.origin for chat in val}
    assert set(repeated) <= set(train) and 40 <= len(val) <= 80
    assert set(prepare_data.split_chats(branches[:60], 0.3)[1]) == set(val) & set(branches[:60])


def test_a_prepared_folder_has_the_documented_files_and_dtypes(prepare):
    folder = prepare(CHATS)
    names = {"train.bin", "val.bin", "train_mask.bin", "val_mask.bin", "tokenizer.json", "meta.json"}
    assert {path.name for path in folder.glob("[!.]*")} == names
    assert np.fromfile(folder / "train.bin", np.uint16)[[0, -1]].tolist() == [BOS, EOS]
    huge = Tokenizer([*map(str, range(70_000)), "好"])
    assert prepare_data.encode_split([single_turn_chat("好", "好")], huge, False).tokens.max() == 70_004


def test_a_tokenizer_is_reused(prepare):
    first = prepare(CHATS, tokenizer_type="subword") / "tokenizer.json"
    assert (prepare(CHATS[:2], "second", tokenizer_in=first) / "tokenizer.json").read_bytes() == first.read_bytes()
    with pytest.raises(UserError, match="Leave out --tokenizer-type"):
        prepare(CHATS, tokenizer_in=first, vocab_size=100)
    with pytest.raises(UserError, match="is not a file that"):
        read_tokenizer(REPO / "model" / "tokenizer.json")


def test_preparing_again_keeps_the_earlier_files(prepare):
    earlier = (prepare(CHATS) / "train.bin").read_bytes()
    assert not (prepare(CHATS) / ".replaced").exists()
    assert [path.read_bytes() for path in prepare(CHATS[:4]).glob(".replaced/*/train.bin")] == [earlier]


def test_a_changed_or_newer_folder_is_refused(prepare):
    folder = prepare(CHATS)
    (folder / "train.bin").write_bytes(b"\0\0")
    with pytest.raises(UserError, match="has changed since it was prepared"):
        read_corpus(folder)
    (folder / "meta.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(UserError, match="has format 2"):
        read_corpus(folder)


def test_a_bad_row_is_named_or_skipped(tmp_path, capsys):
    (source := tmp_path / "rows.jsonl").write_text('{"question": "q", "answer": "a"}\n{"text": "a document"}\n')
    flags = {"data_path": [str(source)], "output_path": tmp_path / "data", "val_frac": 0}
    with pytest.raises(UserError, match="line 2: this is a text row"):
        prepare_data.main(prepare_data.Options(**flags))
    assert not (tmp_path / "data").exists()
    prepare_data.main(prepare_data.Options(**flags, skip_bad_rows=True))
    assert "skipped 1 bad row" in capsys.readouterr().err
