"""Pooling requests outlive their worker, and run on several processes."""

import contextlib
from functools import partial

import pytest

from stoker.contract.errors import RequestError
from stoker.contract.params import SamplingParams
from stoker.contract.pooling import PoolingParams
from stoker.contract.settings import Settings
from stoker.engine.engine import Engine
from support.checkpoints.encoders import write_decoder, write_encoder, write_modules
from support.faults import actions, conditions
from support.faults.injection import Faults
from support.marks import full
from support.worker.pooling import INPUTS, PooledResults, start_pooling

MARK = 255  # No other input has this token.


@contextlib.contextmanager
def faulty_engine(folder, monkeypatch, **settings):
    (orders := folder / "faults").mkdir()
    faults = Faults(orders)
    for name, value in faults.environment.items():
        monkeypatch.setenv(name, value)
    settings = Settings(model=str(folder), dtype="float32", max_num_batched_tokens=40, **settings)
    with contextlib.closing(Engine(settings)) as engine:
        engine.wait_until_ready()
        yield engine, faults


def pool(engine, inputs, task="embed"):
    checker = engine.pooling_checker
    spec = checker.check_params(PoolingParams(task=task))
    states = engine.submit([checker.check(tokens, spec) for tokens in inputs], lambda: None)
    while engine.live:
        engine.poll(wait=True)
    return states


def bits(states):
    return [state.pooled.data for state in states]


@pytest.mark.parametrize(
    "write, task", [(write_encoder, "embed"), full(write_decoder, "token_embed")]
)
def test_a_killed_worker_changes_no_bit(tmp_path, monkeypatch, write, task):
    write(tmp_path)
    write_modules(tmp_path)
    inputs = [*INPUTS[:3], [*INPUTS[5], MARK], *INPUTS[3:]]  # A decoder dies part way through one.
    with faulty_engine(tmp_path, monkeypatch) as (engine, faults):
        want = bits(pool(engine, inputs, task))
        faults.on_step(actions.kill, when=partial(conditions.has_token, token=MARK), once=True)
        assert bits(pool(engine, inputs, task)) == want
        assert not faults.pending
        with pytest.raises(RequestError, match="does not generate text"):
            engine.prompt_checker.check([5], SamplingParams())
        with pytest.raises(RequestError, match="vocabulary runs from 0 to 262"):
            pool(engine, [[263]])


@pytest.mark.full
@pytest.mark.parametrize("write", [write_encoder, write_decoder])
def test_an_input_that_always_crashes_fails_alone(tmp_path, monkeypatch, write):
    write(tmp_path)
    innocent = [INPUTS[1], INPUTS[3], INPUTS[4]]
    with faulty_engine(tmp_path, monkeypatch) as (engine, faults):
        want = bits(pool(engine, innocent))
        faults.on_step(actions.segfault, when=partial(conditions.has_token, token=MARK))
        first, poison, *others = pool(engine, [innocent[0], [4, MARK], *innocent[1:]])
        assert "crashed the model's worker repeatedly" in str(poison.error)
        assert bits([first, *others]) == want == bits(pool(engine, innocent))


@pytest.mark.full
@pytest.mark.parametrize(
    "write", [partial(write_encoder, model_type="modernbert"), write_encoder, write_decoder]
)
def test_a_pipeline_gives_one_ranks_bits(tmp_path, monkeypatch, write):
    write(tmp_path)
    write_modules(tmp_path)
    with faulty_engine(tmp_path, monkeypatch, pipeline_parallel_size=2) as (engine, _):
        assert bits(pool(engine, INPUTS)) == PooledResults(start_pooling(tmp_path)).bits
