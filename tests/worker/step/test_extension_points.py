"""What later models and features build on: rotary positions and step hooks."""

from stoker.layers.rope import ROTARY_POSITIONS
from stoker.manifest.manifest import Manifest
from stoker.manifest.records import WorkspaceSpec
from stoker.worker.startup import declaration
from stoker.worker.step.feature import Feature
from stoker.worker.step.hooks import StepHook
from support.checkpoints.tiny import write_model
from support.worker.in_process import PARAMS, PROMPTS, Replies, start_worker


class ScaledPositions(StepHook):
    def __init__(self, factor):
        self._factor = factor

    def before_launch(self, plan, step):
        positions = [each for chunk in step.chunks for each in range(chunk.start, chunk.end)]
        step.row_inputs[ROTARY_POSITIONS] = [self._factor * each for each in positions]


def test_rotary_positions_are_apart_from_cache_positions(tmp_path):
    """Doubled positions undo a RoPE that is slowed by two, while the cache's stay as they are."""
    write_model(tmp_path / "plain")
    write_model(tmp_path / "slowed", rope_parameters={"rope_type": "linear", "factor": 2.0})
    want = Replies(start_worker(tmp_path / "plain", dtype="float32"), PROMPTS[:1])
    worker = start_worker(tmp_path / "slowed", dtype="float32", enable_prefix_caching=False)
    assert Replies(worker, PROMPTS[:1]).tokens != want.tokens
    worker.driver.hooks.append(ScaledPositions(2))
    assert Replies(worker, PROMPTS[:1]).bits == want.bits


class RowCounter(Feature, StepHook):
    manifest = Manifest((WorkspaceSpec(name="counts", nbytes=1234),))
    num_rows = 0

    def step_hook(self, executor, scheduler):
        return self

    def after_launch(self, plan, step):
        self.num_rows += len(step.tokens)


def test_another_feature_runs_beside_speculation(tiny, monkeypatch):
    counter, declare_features = RowCounter(), declaration.declare_features
    prompts = [[5, 6] * 10]
    want = Replies(start_worker(tiny), prompts, PARAMS)
    monkeypatch.setattr(
        declaration, "declare_features", lambda *arguments: [*declare_features(*arguments), counter]
    )
    worker = start_worker(tiny, {"model": str(tiny), "enable_adaptive_verification": False})
    assert counter.manifest.records[0] in worker.declaration.manifest.records
    counter.num_rows = 0
    got = Replies(worker, prompts, PARAMS)
    assert got.bits == want.bits and got.drafted
    num_decodes = len(got.tokens[0]) - 1 - got.accepted
    assert counter.num_rows == len(prompts[0]) + num_decodes + got.drafted
