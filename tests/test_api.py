import pytest

import xihe
from tests.support import CHATS
from xihe.base.errors import UserError


@pytest.fixture
def conversation(tuned, tokenizer):
    return xihe.load(tuned.save_dir, max_seq_len=80, device="cpu").conversation(temperature=0, max_new_tokens=16)


@pytest.mark.parametrize(("question", "answer"), CHATS)
def test_an_overfitted_model_answers_and_stops_unaided(conversation, tokenizer, question, answer):
    assert conversation.chat(question) == answer
    assert conversation.last_reply.tokens[-1] == tokenizer.turn_end


def test_an_answer_cut_inside_a_character_shows_none_of_it(conversation, tokenizer):
    conversation.decoding.max_new_tokens = len(tokenizer.encode("龘")) + 1
    assert "".join(conversation.stream("写一个难字")) == "龘"


def test_history_loses_its_oldest_exchanges_but_never_the_system_turn(conversation, tokenizer):
    conversation.system = "Be kind."
    for number in range(8):
        list(conversation.stream(f"question {number}"))
        assert len(conversation.last_reply.prompt) + 16 <= 80
    prompt = tokenizer.decode(conversation.last_reply.prompt)
    assert prompt.startswith("system\nBe kind.\nuser\n")
    assert "question 6" in prompt and "question 0" not in prompt


def test_a_question_that_cannot_fit_is_refused_and_costs_no_history(conversation):
    list(conversation.stream("1+1=?"))
    with pytest.raises(UserError, match="context holds 80"):
        list(conversation.stream("9" * 80))
    assert [turn.content for turn in conversation.history] == ["1+1=?", "2"]


def test_continuation_has_no_template_and_no_history(conversation, tokenizer):
    conversation.model.is_chat = False
    for text in ("one", "从前"):
        list(conversation.stream(text))
    assert tokenizer.decode(conversation.last_reply.prompt, show_control=True) == "<|endoftext|>从前"
