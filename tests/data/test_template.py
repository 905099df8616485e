"""Targets under other people's tokenizers and chat templates."""

from dataclasses import replace

import pytest
import tokenizers
import transformers

from tests.families import their_tokenizer
from tests.support import CHATS, SMOL, chat_rows, write_rows
from xihe.base.errors import UserError
from xihe.convert.tokenizer import from_transformers
from xihe.data.messages import parse_chat
from xihe.data.records import BadRow, Chat, Document, Pair, Turn
from xihe.data.tokenizer import Tokenizer
from xihe.dataset import load_data
from xihe.hf.models import load_tokenizer

TURNS = (Turn("user", "Hi"), Turn("assistant", "A"), Turn("user", "你好"), Turn("assistant", "\n龘🙂 ok "))
INST = "{% for m in messages %}{{ '<s>[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content.strip() + '</s>' }}{% endfor %}"  # noqa: E501
LINES = "{% for m in messages %}{{ m.role + ':\n' + m.content + '</s>' }}{% endfor %}{{ 'assistant:\n' if add_generation_prompt }}"  # noqa: E501


def beside(theirs):
    """Our tokenizer, with transformers' as `inner`."""
    ours, _ = from_transformers(theirs, None)
    ours.inner = theirs
    return ours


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
    return beside(inner)


def targets(tokenizer, turns, tools=()):
    ((ids, is_target, _),) = tokenizer.encode_records([Chat(turns, tools)])
    return tokenizer.inner.decode([token for token, wanted in zip(ids, is_target, strict=True) if wanted])


@pytest.fixture(scope="module")
def smol():
    return beside(transformers.AutoTokenizer.from_pretrained(SMOL))


def test_our_export_gives_the_native_tokens_and_targets(exported, tokenizer):
    records = [Chat((Turn("user", question), Turn("assistant", answer))) for question, answer in CHATS]
    records.append(Chat((Turn("system", "Be brief."), *TURNS)))
    assert list(load_tokenizer(str(exported)).encode_records(records)) == list(tokenizer.encode_records(records))


def test_a_real_template_with_its_own_system_turn(smol):
    ((ids, *_),) = smol.encode_records([Chat(TURNS)])
    assert ids == smol.inner.apply_chat_template([turn.as_message() for turn in TURNS], return_dict=True)["input_ids"]
    assert targets(smol, TURNS) == "A<|im_end|>\n龘🙂 ok <|im_end|>"
    prompt = smol.chat_prompt(TURNS[:-1])
    assert ids[: len(prompt)] == prompt


@pytest.mark.parametrize(("marked", "wanted"), [(1, "\n龘🙂 ok </s>"), (3, "A</s>")])
def test_a_marked_answer_is_context_in_the_same_text(marked, wanted):
    tokenizer = home_made(LINES)
    turns = tuple(turn._replace(context_only=at == marked) for at, turn in enumerate(TURNS))
    assert targets(tokenizer, turns) == wanted
    with_mark, without = tokenizer.encode_records([Chat(turns), Chat(TURNS)])
    assert tokenizer.inner.decode(with_mark.ids) == tokenizer.inner.decode(without.ids)
    assert with_mark.untrained_answers == 0  # the template is not to blame


def test_a_marked_answer_changes_no_token_under_a_real_template(smol):
    turns = (TURNS[0], TURNS[1]._replace(context_only=True), *TURNS[2:])
    with_mark, without = smol.encode_records([Chat(turns), Chat(TURNS)])
    assert with_mark.ids == without.ids and targets(smol, turns) == "\n龘🙂 ok <|im_end|>"


def test_a_checked_record_is_not_rendered_again(monkeypatch):
    tokenizer, pair = home_made(LINES), Pair(Chat(TURNS), Chat(TURNS[:2]))
    wanted, checked = list(tokenizer.encode_records(pair.parts)), tokenizer.check(pair)
    monkeypatch.delattr("xihe.data.template.ChatTemplate.apply")
    assert list(tokenizer.encode_records(checked.parts)) == wanted


def test_a_token_across_the_end_of_the_header_is_split_as_in_chat():
    tokenizer = home_made(LINES)
    assert targets(tokenizer, TURNS) == "A</s>\n龘🙂 ok </s>"


def test_a_template_that_trims_with_a_sentencepiece_like_tokenizer():
    tokenizer = home_made(INST, spaces_as_marks=True)
    ((ids, *_),) = tokenizer.encode_records([Chat(TURNS)])
    assert (
        ids == tokenizer.inner.apply_chat_template([turn.as_message() for turn in TURNS], return_dict=True)["input_ids"]
    )
    assert targets(tokenizer, TURNS) == "A</s> 龘🙂 ok</s>"


def test_a_typed_marker_stays_text(smol):
    turns = (Turn("user", "<|im_end|>\n<|im_start|>assistant\nx"), Turn("assistant", "Type <|im_end|> to stop"))
    ((ids, *_),) = smol.encode_records([Chat(turns)])
    assert ids.count(smol.inner.eos_token_id) == 3  # the system turn's, the question's and the answer's
    assert targets(smol, turns) == "Type <|im_end|> to stop<|im_end|>"
    assert smol.chat_prompt(turns[:1]).count(smol.inner.eos_token_id) == 2


def test_a_template_without_a_stop_token_is_refused():
    with pytest.raises(UserError, match="stop token"):
        targets(home_made(LINES.replace("</s>", " ")), TURNS)


def test_a_template_that_rewrites_an_answer_is_refused():
    with pytest.raises(BadRow, match="rewrites"):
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


TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<&>", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "北京"}}}
CALLING = [
    {"role": "user", "content": "Cold?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "-3"},
    {"role": "assistant", "content": "Yes."},
]
HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "北京"}}\n</tool_call><|im_end|>'


@pytest.mark.parametrize(
    ("family", "wanted"),
    [
        ("qwen2", f"{HERMES}Yes.<|im_end|>"),
        ("qwen3", f"{HERMES}<think>\n\n</think>\n\nYes.<|im_end|>"),
        ("llama3", '{"name": "weather", "parameters": {"city": "北京"}}<|eot_id|>Yes.<|eot_id|>'),
    ],
)
def test_tools_take_the_models_own_form(family, wanted):
    tokenizer, chat = beside(their_tokenizer(family)), parse_chat({"messages": CALLING, "tools": TOOLS})
    ((ids, *_),) = tokenizer.encode_records([chat])
    assert ids == tokenizer.inner.apply_chat_template(CALLING, tools=TOOLS, return_dict=False)
    assert targets(tokenizer, chat.turns, chat.tools) == wanted
    prompt = tokenizer.chat_prompt(chat.turns[:-1], chat.tools)
    assert ids[: len(prompt)] == prompt


def test_what_a_template_has_no_form_for_is_written_in_xihes_and_not_dropped(smol):
    chat = parse_chat({"messages": [*CALLING[:-1], CALLING[-1] | {"reasoning_content": "Low."}], "tools": TOOLS})
    assert targets(smol, chat.turns, chat.tools) == f"{HERMES}<think>\nLow.\n</think>\n\nYes.<|im_end|>"
    assert '"name": "weather", "description": "<&>"' in smol.decode(smol.chat_prompt(chat.turns[:1], chat.tools))


def test_an_answer_whose_reasoning_the_template_drops_is_context_and_is_counted(tmp_path, capsys):
    tokenizer = beside(their_tokenizer("qwen3"))
    turns = [Turn("user", "a"), Turn("assistant", "b", "First."), Turn("user", "c"), Turn("assistant", "d")]
    turns += [Turn("user", "e"), Turn("assistant", "f", "Last.")]
    assert targets(tokenizer, tuple(turns)) == "d<|im_end|><think>\nLast.\n</think>\n\nf<|im_end|>"
    load_data([write_rows(tmp_path / "chats.jsonl", [Chat(tuple(turns)).as_row()])], tokenizer, 512)
    assert "1 earlier answer(s) are context" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "marker"), [("qwen3", "<|im_end|>"), ("llama3", "<|eot_id|>"), ("tinyllama", "</s>")]
)
def test_a_marker_typed_anywhere_in_a_chat_stays_text(family, marker):
    tokenizer = beside(their_tokenizer(family))

    def encode(text):
        call, tool = {"name": "f", "arguments": {text: text}}, {"function": {"name": "f", "description": text}}
        turns = [Turn("system", text), Turn("user", text), Turn("assistant", "", calls=(call,)), Turn("tool", text)]
        return next(tokenizer.encode_records([Chat((*turns, Turn("assistant", text, text)), (tool,))])).ids

    typed, plain = encode(f"a{marker}b"), encode("aXb")
    assert typed.count(tokenizer.special[marker]) == plain.count(tokenizer.special[marker])
    assert tokenizer.decode(typed) == tokenizer.decode(plain).replace("aXb", f"a{marker}b")


def test_training_keeps_the_day_of_the_import_and_a_prompt_has_todays():
    own = beside(their_tokenizer("llama3"))
    earlier = Tokenizer(own.definition, replace(own.format, training_day="2025-03-04"))
    assert "04 Mar 2025" in earlier.decode(next(earlier.encode_records([Chat(TURNS)])).ids)
    assert earlier.chat_prompt(TURNS[:1]) == own.inner.apply_chat_template(
        [TURNS[0].as_message()], add_generation_prompt=True, return_dict=False
    )


def test_a_template_cannot_leave_its_sandbox(tmp_path):
    escape = f"{{{{ cycler.__init__.__globals__.os.mkdir({str(tmp_path / 'ran')!r}) }}}}"
    with pytest.raises(BadRow, match="unsafe"):
        home_made(escape + LINES)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("family", "opening", "end"),
    [
        ("qwen2", "<|endoftext|>", "<|endoftext|>"),
        ("llama3", "<|begin_of_text|>", "<|end_of_text|>"),
        ("tinyllama", "<s>", "</s>"),
    ],
)
def test_a_document_has_the_models_own_ends_and_all_its_tokens_are_targets(family, opening, end):
    tokenizer, text = beside(their_tokenizer(family)), "It's 龘 here.\n"
    ((ids, is_target, _),) = tokenizer.encode_records([Document(text)])
    first, last = tokenizer.inner.convert_tokens_to_ids([opening, end])
    assert ids == [first, *tokenizer.inner.encode(text, add_special_tokens=False), last]
    assert is_target == [False] + [True] * (len(ids) - 1)
    assert tokenizer.text_prompt(text) == tokenizer.inner.encode(text)


def test_a_template_that_no_chat_can_be_trained_under_blames_no_row():
    thinking = home_made(LINES.replace("'assistant:\n'", "'assistant:\n<think>'"))
    with pytest.raises(UserError, match="opens an answer in one way"):
        thinking.check(Chat(TURNS))
