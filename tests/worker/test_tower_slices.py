"""A vision tower runs in slices between steps, and only the requests that need it wait."""

import random
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from stoker import SamplingParams
from stoker.contract.messages import Abort
from stoker.engine.replicas.isolation import MAX_CRASHES_AT_ONE_POSITION, Isolation
from stoker.worker.step import images
from support.checkpoints import tiny, towers
from support.checkpoints.towers import prepare, run_to_the_end
from support.images import noise_image
from support.worker.in_process import keep_in_flight, start_worker

PARAMS = SamplingParams(max_tokens=4, logprobs=0, temperature=0, ignore_eos=True)
STREAM = replace(PARAMS, max_tokens=500)
LARGEST_TILE = 100  # tokens


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tower")
    tiny.write_hybrid(folder, "tiny-qwen3-vl")
    towers.write_processor(folder, most_tokens=LARGEST_TILE)
    return folder


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr(images, "MIN_SLICE_WORK", 1)


def start(folder, **settings):
    return start_worker(folder, **{"max_model_len": 600, "max_num_batched_tokens": 64} | settings)


def square(seed, side):
    """Returns an image of side * side tokens."""
    return noise_image(seed, 8 * side, 8 * side)


def watch_tower(worker):
    """Returns a list that gets each tile's number of tokens as its encoding begins."""
    begun, tower = [], worker.declaration.model.tower
    encode = tower.encode
    tower.encode = lambda ops, patches: begun.append(patches.num_tokens) or encode(ops, patches)
    return begun


def turn(worker):
    plan = worker.schedule()
    return plan, worker.run(plan)


def test_a_stream_gets_a_step_after_every_slice_and_no_slice_outweighs_a_full_step(folder):
    worker = start(folder)
    works, ops = [], worker.ops
    linear, attention = ops.linear, ops.attention
    sizes = {
        id(handle.value): spec.multiply_adds
        for spec, handle in worker.declaration.model.handles.items()
        if getattr(spec, "role", "") == "vision"
    }

    # Steps are replayed, so only the tower calls these.
    def counted_linear(out, x, matrix, *others, **named):
        works[-1] += len(x) * sizes[id(matrix)]
        linear(out, x, matrix, *others, **named)

    def counted_attention(out, queries, cache, batch, scale):
        works[-1] += 2 * queries.size * (int(batch.positions[0]) + 1)
        attention(out, queries, cache, batch, scale)

    ops.linear, ops.attention = counted_linear, counted_attention
    prepare(folder, "Look: @", square(0, 10)).submit(worker, 0, PARAMS)
    prepare(folder, "Count.").submit(worker, 1, STREAM)
    gave_token = []
    while 0 not in worker.scheduler.running:
        assert 0 in worker.scheduler.waiting, "the image's request has failed"
        works.append(0)
        gave_token.append(any(output.id == 1 for output in turn(worker)[1].outputs))
    assert len(gave_token) > 40 and all(gave_token[::2])
    # Each of three layers has two projections of 80 values, two of 40 and three of 56.
    full_step = 64 * 3 * 40 * (2 * 80 + 2 * 40 + 3 * 56)
    assert 0 < max(works) <= full_step < sum(works) / 10


def test_the_length_of_a_slice_changes_no_bit(folder, monkeypatch):
    prompt = prepare(folder, "Look: @", square(0, 10))
    replies = []
    for work in (1, 1 << 40):
        monkeypatch.setattr(images, "MIN_SLICE_WORK", work)
        prompt.submit(worker := start(folder), 0, PARAMS)
        replies.append(run_to_the_end(worker)[0])
    assert replies[0] == replies[1]


def test_a_small_image_does_not_wait_for_a_large_one(folder):
    worker = start(folder)
    prepare(folder, "@", square(0, 9)).submit(worker, 0, PARAMS)
    for _ in range(4):
        turn(worker)
    prepare(folder, "@", square(1, 3)).submit(worker, 1, PARAMS)
    assert list(run_to_the_end(worker)[0]) == [1, 0]


def test_a_tile_in_a_cached_prefix_is_not_encoded(folder, monkeypatch):
    monkeypatch.setattr(images, "CACHE_BYTES", 0)
    worker = start(folder)
    begun = watch_tower(worker)
    old = f"@ {'Long ago. ' * 4}"
    prompts = [(old, square(0, 8)), ("@", square(1, 10)), (f"{old}@", square(0, 8), square(2, 3))]
    for index, prompt in enumerate(prompts):
        prepare(folder, *prompt).submit(worker, index, PARAMS)
        run_to_the_end(worker)
    assert begun == [64, 100, 9]


def test_features_are_cached_by_content_and_the_least_recently_used_go_first(folder, monkeypatch):
    monkeypatch.setattr(images, "CACHE_BYTES", 0)  # The cache then holds two of these.
    worker = start(folder, enable_prefix_caching=False)
    begun, counts = watch_tower(worker), []
    for seed in (1, 2, 1, 3, 1, 2):
        prepare(folder, "@", square(seed, 7)).submit(worker, 0, PARAMS)
        run_to_the_end(worker)
        counts.append(len(begun))
    assert counts == [1, 2, 2, 3, 3, 4]


def test_choices_of_one_prompt_encode_and_compute_it_once(folder):
    worker = start(folder)
    begun = watch_tower(worker)
    prompt = prepare(folder, f"@{'Go on. ' * 20}@{' Well?' * 5}", square(0, 5), square(1, 9))
    for index in range(3):
        prompt.submit(worker, index, PARAMS)
    _, reports = run_to_the_end(worker)
    assert begun == [25, 81]
    assert sum(report.tokens for report in reports) <= len(prompt.tokens) + 3 * (16 + 4)


def test_an_abort_frees_the_work_on_a_tile_unless_another_request_waits_for_it(folder):
    worker = start(folder)
    begun = watch_tower(worker)
    prompt = prepare(folder, "@", square(0, 10))
    for index in range(2):
        prompt.submit(worker, index, PARAMS)
    for index in range(2):
        for _ in range(4):
            turn(worker)
        assert worker.images._begun and begun == [100]
        worker.handle(Abort([index]))
    turn(worker)
    assert worker.is_idle and not worker.images._begun and not worker.images._features


def test_a_failure_in_the_tower_ends_only_the_requests_with_that_tile(folder, monkeypatch):
    good, bad = (prepare(folder, "Look: @", square(seed, 6)) for seed in range(2))
    text = prepare(folder, "Count.")
    worker = start(folder, enable_prefix_caching=False)
    for index, prompt in enumerate([good, text]):
        prompt.submit(worker, index, PARAMS)
    want, _ = run_to_the_end(worker)

    worker = start(folder)
    for index, prompt in {2: bad, 0: good, 3: bad, 1: text}.items():
        prompt.submit(worker, index, PARAMS)
    reports = [turn(worker)[1] for _ in range(3)]
    with monkeypatch.context() as patch:
        patch.setattr(worker.ops, "layer_norm", Mock(side_effect=MemoryError))
        while 2 in worker.scheduler.waiting:
            reports.append(turn(worker)[1])
    assert [(each.id, each.finish_reason) for each in reports[-1].outputs] == [
        (2, "error"),
        (3, "error"),
    ]
    assert "MemoryError" in reports[-1].outputs[0].fault
    assert run_to_the_end(worker)[0][0] == want[0]
    outputs = [output for report in reports for output in report.outputs if output.id == 1]
    assert outputs and not any(output.finish_reason == "error" for output in outputs)


def test_a_crash_in_the_tower_is_blamed_on_the_request_with_the_image(folder):
    worker = start(folder)
    prepare(folder, "Count.").submit(worker, 1, STREAM)
    prepare(folder, "Look: @", square(0, 6)).submit(worker, 2, PARAMS)
    turn(worker)
    shape = worker.shape_in_flight(worker.schedule())
    isolation = Isolation()
    culprits = [isolation.record_crash(shape, {1, 2}) for _ in range(MAX_CRASHES_AT_ONE_POSITION)]
    assert culprits[-1] == 2


@pytest.mark.parametrize("seed", range(3))
def test_a_crowd_of_images_stays_within_the_cache_and_keeps_its_bits(folder, monkeypatch, seed):
    """Aborts, preemption, priorities and a pipeline all change who needs which tile."""
    chance = random.Random(seed)
    pictures = [square(index, side) for index, side in enumerate([2, 3, 3, 5, 7, 8, 10])]
    prompts = []
    for _ in range(14):
        shown = chance.choices(pictures, k=chance.randrange(4))
        text = "".join(f"{'word ' * chance.choice([0, 0, 9])}@" for _ in shown)
        prompts.append(prepare(folder, f"{text} Well?", *shown))
    params = replace(PARAMS, max_tokens=24)
    alone = start(folder, max_num_seqs=1, max_num_batched_tokens=512)
    for index, prompt in enumerate(prompts):
        prompt.submit(alone, index, params)
    want, _ = run_to_the_end(alone)

    monkeypatch.setattr(images, "CACHE_BYTES", 0)
    worker = start(folder, scheduling_policy="priority")
    worker.scheduler.cache.pools[0].size = 28
    if seed == 2:
        keep_in_flight(worker, 2)
    aborted, pending, got = {3, 8}, list(enumerate(prompts)), {}
    for _ in range(20_000):
        if pending and chance.random() < 0.2:
            index, prompt = pending.pop(0)
            prompt.submit(worker, index, params, priority=chance.randrange(2))
        if chance.random() < 0.05:
            worker.handle(Abort(list(aborted)))
        for output in turn(worker)[1].outputs:
            got.setdefault(output.id, []).extend(output.scores)
        held = sum(map(len, worker.images._features.values()))
        assert held + sum(worker.scheduler.tiles._begun.values()) <= LARGEST_TILE
        if not pending and worker.is_idle:
            break
    assert all(got[index] == want[index][1] for index in want.keys() - aborted)
