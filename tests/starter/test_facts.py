from quickstart import MAX_SEQ_LEN
from xihe.data.layouts import parse_record
from xihe.data.reader import read_records
from xihe.dataset import load_data
from xihe.starter.facts import write_starter_data


def test_the_scored_phrasings_occur_nowhere_in_training_but_their_answers_do(tmp_path):
    documents, chats, questions = write_starter_data(tmp_path)
    trained = documents.read_text(encoding="utf-8") + chats.read_text(encoding="utf-8")
    asked = [
        exchange
        for chat in read_records(questions, parse_record)
        for exchange in zip(chat.turns[::2], chat.turns[1::2], strict=True)
    ]
    assert len(asked) > 300
    assert all(question.content not in trained and answer.content in trained for question, answer in asked)


def test_conversations_mix_languages_and_outgrow_the_context(tmp_path, tokenizer):
    for path in write_starter_data(tmp_path)[1:]:
        chats = list(read_records(path, parse_record))
        assert sum(len({turn.content.isascii() for turn in chat.turns}) == 2 for chat in chats) > len(chats) / 2
        assert load_data([str(path)], tokenizer, MAX_SEQ_LEN).summary()["truncated"] > len(chats) / 10
