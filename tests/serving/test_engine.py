"""The engine, turned by hand."""

import weakref

import pytest

from tests.serving.scripted import ScriptedModel
from tests.support import random_model, save_model
from xihe.base.errors import UserError
from xihe.inference.batch import Reply, Row
from xihe.inference.sampling import Decoding, Sampler
from xihe.serving.catalog import Catalog
from xihe.serving.engine import Engine, Job
from xihe.serving.errors import ApiError
from xihe.serving.options import ServingOptions


@pytest.fixture(scope="module")
def models(folder):
    return list(Catalog(ServingOptions(save_dir=folder)).listing().values())[1:]


def submit(engine, served, tokens=3):
    heard = []
    job = Job(served, Row(Reply([5]), Sampler(Decoding(max_new_tokens=tokens))), heard.append)
    job.heard = heard
    engine.submit(job)
    return job


def step(engine, times):
    for _ in range(times):
        engine.step()


def test_requests_share_passes_up_to_the_batch_limit_and_the_queue_is_bounded(models):
    scripted = ScriptedModel()
    engine = Engine(scripted.load, ServingOptions(max_batch=2, max_queue=1))
    jobs = [submit(engine, models[0], tokens=5) for _ in range(3)]
    with pytest.raises(ApiError, match="queue is full"):
        submit(engine, models[0])
    step(engine, 5)
    assert ([len(job.heard) for job in jobs], scripted.passes) == ([5, 5, 0], 5)
    step(engine, 5)
    assert jobs[2].heard[-1].finish == "length"


def test_a_withdrawn_job_gets_no_more_work_and_frees_its_place(models):
    engine = Engine(ScriptedModel().load, ServingOptions(max_batch=1, max_queue=1))
    running, waiting = submit(engine, models[0], tokens=100), submit(engine, models[0])
    engine.step()
    engine.withdraw(waiting)
    later = submit(engine, models[0])
    engine.withdraw(running)
    step(engine, 3)
    assert [len(job.row.reply.tokens) for job in (running, waiting, later)] == [1, 0, 3]


def test_models_load_on_demand_within_the_bound_and_in_turn(models):
    alive, loads = weakref.WeakSet(), []

    def load(served):
        alive.add(scripted := ScriptedModel())
        loads.append((models.index(served), len(alive)))
        return scripted

    engine = Engine(load, ServingOptions(max_models=2))
    jobs = [submit(engine, models[index], tokens) for index, tokens in [(0, 6), (1, 3), (2, 3), (0, 3)]]
    engine.step()
    assert [len(job.heard) for job in jobs] == [1, 1, 0, 0]
    step(engine, 7)
    assert [len(job.heard) for job in jobs] == [6, 3, 3, 3]
    assert loads == [(0, 1), (1, 2), (2, 2)]


def test_a_model_that_fails_takes_only_its_own_requests_with_it(models):
    puppets = {models[0]: ScriptedModel(), models[1]: ScriptedModel()}

    def load(served):
        if served not in puppets:
            raise UserError("damaged")
        return puppets[served]

    engine = Engine(load, ServingOptions(max_models=3))
    good, broken, unloadable = (submit(engine, served, tokens=5) for served in models)
    engine.step()
    puppets[models[1]].failure = RuntimeError("out of memory")
    step(engine, 3)
    puppets[models[1]].failure = None
    again = submit(engine, models[1])
    step(engine, 3)
    assert good.heard[-1].finish == again.heard[-1].finish == "length"
    assert (broken.heard[-1].status, str(unloadable.heard[0])) == (500, "damaged")


def test_a_request_that_finds_no_memory_leaves_the_batch_running(models):
    scripted = ScriptedModel()
    engine = Engine(scripted.load, ServingOptions())
    first = submit(engine, models[0], tokens=4)
    engine.step()
    new_cache = scripted.new_cache
    scripted.new_cache = lambda rows, capacity: new_cache(rows, capacity) if rows == 1 else bytearray(2**62)
    second = submit(engine, models[0])
    step(engine, 3)
    assert (first.heard[-1].finish, second.heard[0].status) == ("length", 500)


def test_weights_replaced_while_a_request_waits_are_not_mixed_with_its_prompt(tmp_path):
    save_model(random_model(), tmp_path)
    options = ServingOptions(save_dir=tmp_path)
    engine = Engine(ScriptedModel().load, options)
    job = submit(engine, Catalog(options).find("xihe"))
    save_model(random_model(seed=1), tmp_path)
    engine.step()
    assert job.heard[0].status == 503
