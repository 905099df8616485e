from xihe.data.layouts import parse_record
from xihe.data.reader import read_records
from xihe.starter.facts import write_starter_data


def test_the_scored_phrasings_occur_nowhere_in_training_but_their_answers_do(tmp_path):
    documents, chats, questions = write_starter_data(tmp_path)
    trained = documents.read_text(encoding="utf-8") + chats.read_text(encoding="utf-8")
    asked = [chat.turns for chat in read_records(questions, parse_record)]
    assert len(asked) > 300
    assert all(question.content not in trained and answer.content in trained for question, answer in asked)
