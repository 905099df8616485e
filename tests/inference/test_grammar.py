"""Grammars, against jsonschema and the chat templates."""

import gc
import json
import socket
import sys
import weakref
from functools import reduce

import jsonschema
import numpy as np
import pytest

from tests.families import FAMILIES, import_family
from tests.support import random_model, run
from xihe.base.errors import UserError
from xihe.data.records import Chat, Turn
from xihe.data.tokenizer import Tokenizer
from xihe.inference.batch import Reply, Row, RunningBatch
from xihe.inference.generate import as_they_finish
from xihe.inference.grammar import Grammar, choice_grammar, json_grammar, tool_call_grammar
from xihe.inference.sampling import Decoding, Sampler


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


ITEM = closed(名称={"type": "string", "maxLength": 3}, price={"type": "integer", "minimum": -5, "maximum": 120})
ORDER = closed(
    status={"enum": ["已取消", "shipped", 'a"\n龘', None]},
    items={"type": "array", "items": {"$ref": "#/$defs/商品"}, "minItems": 1, "maxItems": 2},
    code={"anyOf": [{"type": "string", "pattern": r"^[A-Z]\d{2}$"}, {"type": "boolean"}]},
) | {"$defs": {"商品": ITEM}}
TOOLS = [{"type": "function", "function": one} for one in ({"name": "订购", "parameters": ORDER}, {"name": "now"})]
CALL = {"name": "订购", "arguments": {"status": "已取消", "items": [{"名称": "茶", "price": 3}], "code": "A12"}}


@pytest.fixture(scope="module", params=["built in", *FAMILIES])
def family(request, tmp_path_factory):
    if request.param == "built in":
        return random_model(vocab_size=6400), Tokenizer.load()
    saved = import_family(request.param, tmp_path_factory.mktemp("family"))
    return saved.load(), saved.tokenizer()


def sample(model, tokenizer, grammar, count):
    grammar, prompt = Grammar(tokenizer, grammar), tokenizer.chat_prompt([Turn("user", "hi")])
    decoding = Decoding(temperature=2, top_p=1, seed=0, max_new_tokens=250)
    rows = [Row(Reply(prompt), Sampler(decoding, index, constraint=grammar.start())) for index in range(count)]
    list(as_they_finish(RunningBatch(model, tokenizer.stop_ids), rows, count))
    assert [(row.reply.finish, row.sampler.constraint.error) for row in rows] == [("stop", None)] * count
    return [tokenizer.decode(row.reply.tokens) for row in rows]


def takes(tokenizer, grammar, text):
    """Whether it may be a whole answer."""
    state = Grammar(tokenizer, grammar).start()
    for token in [*tokenizer.encode_continuation(text), tokenizer.stop_ids[-1]]:
        if not state.allowed()[token]:
            return False
        state.accept(token)
    return True


def test_a_random_models_answers_fit_the_schema(family):
    answers = sample(*family, json_grammar(ORDER), 12)
    assert len(set(answers)) == 12
    for answer in answers:
        jsonschema.validate(json.loads(answer), ORDER)


def test_a_random_model_gives_each_allowed_answer_and_no_other(family):
    allowed = ["是", "是龘", 'a "b"\n/\\']
    assert set(sample(*family, choice_grammar(allowed), 64)) == set(allowed)


def test_every_stop_token_is_allowed_exactly_when_the_text_is_complete(family):
    _, tokenizer = family
    state, said = Grammar(tokenizer, choice_grammar(["1", "1<1"])).start(), ""
    control = sorted({*tokenizer.special.values(), *tokenizer.stop_ids})
    for character in "1<1 ":
        allowed = {token for token in control if state.allowed()[token]}
        assert allowed == (set(tokenizer.stop_ids) if said in ("1", "1<1") else set())
        state.accept(tokenizer.token_bytes.index(character.encode()))
        said += character


def test_a_call_is_laid_out_as_the_template_writes_it(family):
    _, tokenizer = family
    tagged = tokenizer.template.tags_calls

    def written(*calls):
        turns = (Turn("user", "hi"), Turn("assistant", "", calls=calls))
        (encoded,) = tokenizer.encode_records([Chat(turns, tuple(TOOLS))])
        answer = tokenizer.decode(np.array(encoded.ids)[encoded.is_target].tolist())
        return answer.rpartition("</think>\n\n")[2]

    one, several = (tool_call_grammar(TOOLS, tagged, several) for several in (False, True))
    assert takes(tokenizer, one, written(CALL))
    assert not takes(tokenizer, one, written(CALL | {"name": "now"}))
    assert not takes(tokenizer, one, written(CALL | {"name": "other"}))
    if tagged:
        both = written(CALL, {"name": "now", "arguments": {}})
        assert takes(tokenizer, several, both) and not takes(tokenizer, one, both)


def test_no_schema_means_any_object_with_the_spacing_of_dumps(tokenizer):
    value, grammar = {"a": [1.5, {"二": None}], "b": "<|im_end|>\n"}, json_grammar(None)
    text = json.dumps(value, ensure_ascii=False)
    assert takes(tokenizer, grammar, text)
    for other in ("[1]", f" {text}", f"{text}\n", text.replace(": ", ":  "), text[:-1]):
        assert not takes(tokenizer, grammar, other)


def test_a_schema_may_refer_to_itself(tokenizer):
    tree = json_grammar(closed(children={"type": "array", "items": {"$ref": "#"}}))
    assert takes(tokenizer, tree, '{"children": [{"children": []}]}')
    assert not takes(tokenizer, tree, '{"children": [1]}')


def test_an_object_may_have_as_many_optional_properties_as_the_limit_says(tokenizer):
    wide = json_grammar({"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(500)}})
    assert takes(tokenizer, wide, '{"p3": 1, "p499": 2}')


def chain(length, link):
    definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): {"type": "integer"}}}


REFUSED = [
    ({"type": "text"}, "Invalid type: text"),
    ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum .3. is greater than maximum"),
    (closed(next={"$ref": "#"}), "could never end"),
    (closed(tags={"uniqueItems": True}), "at #/properties/tags, the keyword 'uniqueItems' is not supported"),
    ({"requierd": ["a"]}, "Is it 'required'"),
    ({"name": "answer", "schema": {}}, "the keyword 'name'"),
    ({"properties": {"a": "string"}}, "at #/properties/a, a schema such as"),
    ({"uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "Use anyOf"),
    ({"type": "string", "format": "colour"}, "Unknown format: colour"),
    ({"type": "string", "pattern": "(?=a)"}, "look-ahead"),
    ({"maxItems": 2**31}, "above 10,000"),
    ({"minProperties": 2}, "repeating a key"),
    ({"enum": [2**53 + 1]}, "too large to be written exactly"),
    ({"$ref": "#/$defs/missing"}, "leads nowhere"),
    ({"items": {"$id": "other", "items": {"$ref": "#"}}}, "only the top"),
    ({"const": float("nan")}, "not JSON"),
    ({"const": "\ud800"}, "not valid UTF-8"),
    ([], "must be an object"),
    ({"description": "a" * 10**6}, "more than 1,000,000 characters"),
    ({"properties": {str(n): {} for n in range(501)}}, "more than 500"),
    (reduce(lambda inner, _: {"items": inner}, range(100_000), {}), "nested too deeply"),
    (chain(20_000, lambda part: part), "64 levels"),  # the library's stack would overflow
    (chain(25, lambda part: {"allOf": [part, part]}), "20,000 parts"),
]


@pytest.mark.parametrize("case", range(len(REFUSED)), ids=[cause for _, cause in REFUSED])
def test_a_schema_that_cannot_be_held_to_is_refused_with_the_cause(tokenizer, case):
    schema, cause = REFUSED[case]
    with pytest.raises(UserError, match=cause):
        Grammar(tokenizer, json_grammar(schema))


def test_a_remote_reference_is_not_fetched(tokenizer):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(UserError, match="not a place in this schema"):
            Grammar(tokenizer, json_grammar({"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a.json"}))
        with pytest.raises(BlockingIOError):
            server.accept()


def test_after_an_error_only_stop_tokens_are_allowed_and_other_answers_go_on(tokenizer):
    grammar = Grammar(tokenizer, choice_grammar(["yes"]))
    broken, other = grammar.start(), grammar.start()
    broken.accept(tokenizer.encode("no")[0])
    assert set(broken.allowed().nonzero()[:, 0].tolist()) == set(tokenizer.stop_ids)
    assert broken.error
    assert other.allowed()[tokenizer.encode("y")[0]] and not other.error


def test_a_grammar_does_not_keep_its_tokenizer_alive():
    tokenizer = Tokenizer.load()
    Grammar(tokenizer, json_grammar(None))
    reference, tokenizer = weakref.ref(tokenizer), None
    gc.collect()
    assert reference() is None


def test_llguidance_is_imported_only_for_a_grammar_and_transformers_never():
    program = """
import sys, chat, eval_model
from xihe.inference.grammar import Grammar, Tokenizer, json_grammar
before = "llguidance" in sys.modules
Grammar(Tokenizer.load(), json_grammar(None))
print(before, "transformers" in sys.modules)"""
    assert run([sys.executable, "-c", program]).stdout == "False False\n"
