"""What a start maps, what it rebuilds, and what a bad disk costs."""

import errno
import gc
import os
import shutil
import threading

import pytest
from msgspec.structs import replace
from safetensors.torch import load_file

from stoker.contract.model_files import TensorPlace, WeightUpdate, stamp_files
from stoker.contract.settings import Settings
from stoker.weights.cache import digests, entry, keys, sealed
from stoker.weights.cache.folder import SUMMARY_FILE, WEIGHTS_FILE
from stoker.weights.checkpoint import StoredTensor, read_headers
from stoker.weights.store import WeightStore
from support.checkpoints.editing import copy_model, copy_with_tensors
from support.checkpoints.encoders import write_encoder
from support.checkpoints.families import FAMILIES, write_family
from support.checkpoints.microscaled import MICROSCALED, write_gpt_oss
from support.checkpoints.mtp import write_with_mtp
from support.checkpoints.quantised import FORMATS, quantise_folder, write_quantisable
from support.gguf.tiny import write_granite_moe
from support.updates import perturbed, save_like, stored_tensors
from support.weight_cache import Started, entries, finish_writing, mapped_entries, write_moe


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """Its experts' weights include outliers, and it is too large for samples to cover."""
    return write_moe(tmp_path_factory.mktemp("moe"), moe_intermediate_size=600)


@pytest.fixture(scope="module")
def want(moe):
    return Started(moe).bits


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def forbid(monkeypatch, owner, *names):
    for name in names:
        monkeypatch.setattr(owner, name, lambda *_, name=name: pytest.fail(f"{name} was called"))


def flip_a_bit(path, offset):
    """Leaves the file's size and its time of modification as they were."""
    status = path.stat()
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 0x80]), offset)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def assert_maps_the_same_bits(model, cache, num_entries=1, **settings):
    cold = Started(model, cache, **settings)
    warm = Started(model, cache, **settings)
    assert (cold.verbs, warm.verbs) == (["wrote"] * num_entries, ["mapped"] * num_entries)
    assert warm.worker.declaration.manifest == cold.worker.declaration.manifest
    assert warm.worker.ops.packed_bytes == cold.worker.ops.packed_bytes
    assert warm.bits == cold.bits


def test_a_warm_start_maps_and_neither_hashes_nor_examines_a_matrix(moe, want, cache, monkeypatch):
    cold = Started(moe, cache)
    assert cold.bits == want and cold.verbs == ["wrote"] and not mapped_entries(cache)
    assert cache.stat().st_mode & 0o077 == 0
    forbid(monkeypatch, WeightStore, "measure", "check", "parts")
    forbid(monkeypatch, digests, "_chunk_digests")
    warm = Started(moe, cache)
    assert warm.bits == want and warm.verbs == ["mapped"] and len(mapped_entries(cache)) == 1


def test_reading_a_large_matrix_shows_progress(moe, cache, monkeypatch):
    Started(moe, cache)
    pulses = []
    monkeypatch.setattr(entry, "PRELOAD_BYTES", 4096)
    monkeypatch.setattr(Started, "pulse", lambda self: pulses.append(None))
    started = Started(moe, cache)
    assert started.verbs == ["mapped"] and len(pulses) > started.worker.ops.packed_bytes / 4096


def test_a_warm_start_does_not_compare_a_tied_head_again(tiny, tmp_path, cache, monkeypatch):
    table = load_file(tiny / "model.safetensors")["model.embed_tokens.weight"]
    model = copy_with_tensors(tiny, tmp_path, {"lm_head.weight": table}, tie_word_embeddings=True)
    assert Started(model, cache).worker.declaration.model.store.source.comparisons
    forbid(monkeypatch, StoredTensor, "equals")
    assert Started(model, cache).verbs == ["mapped"]


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("gptq reordered", "exl3") else pytest.param(name, marks=pytest.mark.full)
        for name in FORMATS
    ],
)
def test_every_stored_format(tmp_path, cache, name):
    model = write_quantisable(tmp_path / "model", "qwen3_moe")
    quantise_folder(model, FORMATS[name], lambda tensor: "_proj" in tensor)
    assert_maps_the_same_bits(model, cache)


def test_a_gguf(tmp_path, cache):
    path, _ = write_granite_moe(tmp_path)
    assert_maps_the_same_bits(path, cache)


@pytest.mark.full
@pytest.mark.parametrize("name", MICROSCALED)
def test_every_microscaled_format(tmp_path, cache, name):
    model = write_quantisable(tmp_path / "model", "qwen3_moe")
    quantise_folder(model, MICROSCALED[name], lambda tensor: "_proj" in tensor)
    assert_maps_the_same_bits(model, cache)


@pytest.mark.full
def test_stacks_of_4_bit_floats_beside_weights_rounded_to_int4(tmp_path, cache):
    write_gpt_oss(tmp_path / "model")
    assert_maps_the_same_bits(tmp_path / "model", cache, quantization="int4")


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_every_family_with_its_tower(tmp_path, cache, family):
    write_family(tmp_path / "model", family)
    assert_maps_the_same_bits(tmp_path / "model", cache, dtype="bfloat16")


def test_an_encoder_maps_its_own_plain_weights(tmp_path, cache):
    write_encoder(tmp_path / "model")
    verbs = [Started(tmp_path / "model", cache, dtype="bfloat16").verbs for _ in range(2)]
    assert verbs == [["wrote"], ["mapped"]]


def test_a_draft_model_has_an_entry_of_its_own(moe, tiny, cache):
    config = {"model": str(tiny), "num_speculative_tokens": 2}
    assert_maps_the_same_bits(moe, cache, num_entries=2, speculative_config=config)


@pytest.mark.full
def test_an_mtp_layer_has_an_entry_of_its_own(tmp_path, cache):
    write_with_mtp(tmp_path / "model", "tiny-qwen3-next")
    config = {"method": "mtp", "num_speculative_tokens": 2}
    assert_maps_the_same_bits(tmp_path / "model", cache, num_entries=2, speculative_config=config)


def test_only_settings_that_change_the_weights_get_another_entry(moe, cache):
    roundings = [{"quantization": name} for name in ("int4", "int8", "fp8")]
    for settings in ({}, {"dtype": "float32"}, *roundings):
        assert_maps_the_same_bits(moe, cache, **settings)
    assert Started(moe, cache, max_num_seqs=3, enable_lora=True, seed=5).verbs == ["mapped"]
    assert len(entries(cache)) == 5


@pytest.mark.parametrize(
    "name, value",
    [("release", lambda: "99.0"), ("_code_digest", lambda _: b"other"), ("FORMAT_VERSION", 99)],
)
def test_another_builds_entry_is_not_used(moe, cache, monkeypatch, name, value):
    Started(moe, cache)
    monkeypatch.setattr(keys, name, value)
    assert Started(moe, cache).verbs == ["wrote"]


def test_a_copy_of_the_checkpoint_or_of_the_cache_serves(moe, want, tmp_path, cache):
    Started(moe, cache)
    copy = shutil.copytree(moe, tmp_path / "copy")
    started = Started(copy, shutil.copytree(cache, tmp_path / "other cache"))
    assert started.verbs == ["mapped"] and started.bits == want


def test_an_edit_that_keeps_the_stamp_is_seen(moe, tmp_path, cache):
    model = copy_model(moe, tmp_path)
    Started(model, cache)
    stamps = stamp_files(model, ["model.safetensors"])
    flip_a_bit(model / "model.safetensors", 1_000_001)
    assert stamp_files(model, ["model.safetensors"]) == stamps
    assert Started(model, cache).verbs == ["wrote"]


DAMAGES = {
    "a flipped bit": lambda path: flip_a_bit(path / WEIGHTS_FILE, 300_001),
    "truncated": lambda path: os.truncate(path / WEIGHTS_FILE, 4096),
    "empty": lambda path: os.truncate(path / WEIGHTS_FILE, 0),
    "no weights": lambda path: (path / WEIGHTS_FILE).unlink(),
    "a torn summary": lambda path: os.truncate(path / SUMMARY_FILE, 90),
    "a flipped summary": lambda path: flip_a_bit(path / SUMMARY_FILE, 90),
    "a foreign summary": lambda path: sealed.write_sealed(path / SUMMARY_FILE, [1, 2]),
    "a killed writer": lambda path: path.rename(path.with_suffix(".partial")),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_rebuilt(moe, want, cache, damage):
    Started(moe, cache)
    (path,) = entries(cache)
    DAMAGES[damage](path)
    rebuilt = Started(moe, cache)
    assert rebuilt.bits == want and rebuilt.verbs[-1] == "wrote" and "mapped" not in rebuilt.verbs
    warm = Started(moe, cache)
    assert warm.bits == want and warm.verbs == ["mapped"] and entries(cache) == [path]


def test_an_entry_under_anothers_name_is_not_used(moe, want, cache):
    Started(moe, cache)
    Started(moe, cache, quantization="int4")
    own, other = entries(cache)
    shutil.rmtree(own)
    other.rename(own)
    started = Started(moe, cache)
    assert started.verbs == ["wrote"] and started.bits == want


def fill_the_disk(descriptor):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def run_out_of_memory(descriptor):
    raise MemoryError


@pytest.mark.parametrize(
    "fault", ["No space left", "MemoryError", "read-only", "Not a directory", "free disk"]
)
def test_a_bad_disk_costs_only_a_warning(moe, want, cache, monkeypatch, fault):
    if fault == "No space left":
        monkeypatch.setattr(os, "fsync", fill_the_disk)
    elif fault == "MemoryError":
        monkeypatch.setattr(os, "fsync", run_out_of_memory)
    elif fault == "read-only":  # Permissions would not stop root.
        monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    elif fault == "Not a directory":
        cache.touch()
        cache = cache / "below"
    else:
        usage = shutil.disk_usage(cache.parent)._replace(free=100_000)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    started = Started(moe, cache)
    assert started.bits == want and started.verbs == ["warning"] and not entries(cache)
    assert fault in started.news[-1].text and sum(each.writers for each in started.news) == 0


@pytest.fixture
def gate(monkeypatch):
    """Writers stop before their first matrix until the event is set."""
    is_open = threading.Event()
    add_matrix = entry.EntryWriter.add_matrix

    def wait_and_add(writer, parts):
        while not is_open.wait(0.01):
            writer._on_progress()
        add_matrix(writer, parts)

    monkeypatch.setattr(entry.EntryWriter, "add_matrix", wait_and_add)
    yield is_open
    is_open.set()
    finish_writing()


def test_of_two_starts_at_once_both_serve_and_one_writes(moe, want, cache, gate):
    both = [Started(moe, cache, wait=False) for _ in range(2)]
    assert [each.bits for each in both] == [want, want]
    gate.set()
    finish_writing()
    assert sorted(each.verbs for each in both) == [["another"], ["wrote"]]
    assert len(entries(cache)) == 1 and Started(moe, cache).bits == want


def test_a_checkpoint_that_changes_during_the_write_gets_no_entry(moe, tmp_path, cache, gate):
    model = copy_model(moe, tmp_path)
    started = Started(model, cache, wait=False)
    flip_a_bit(model / "model.safetensors", 1_000_001)
    gate.set()
    finish_writing()
    assert "have changed" in started.news[-1].text and not entries(cache)


def test_dropping_the_weights_ends_the_write_and_the_mapping(moe, want, cache, gate):
    started = Started(moe, cache, wait=False)
    weights = started.worker.weights
    weights.drop()
    assert started.verbs == ["nothing"] and not entries(cache)
    gate.set()
    for verb in ("wrote", "mapped"):
        assert weights.load() is None
        finish_writing()
        assert started.verbs[-1] == verb and started.bits == want
        weights.drop()
    gc.collect()
    assert not mapped_entries(cache)


def test_an_update_neither_reads_nor_writes_the_cache(moe, want, tmp_path, cache):
    updated = save_like(moe, tmp_path / "updated", perturbed(stored_tensors(moe), seed=1))
    places = {
        name: TensorPlace(str(tensor.path), *tensor[1:5])
        for name, tensor in read_headers(updated).items()
    }
    Started(moe, cache)
    started = Started(moe, cache)
    weights = started.worker.weights
    weights.replace(replace(weights.files, update=WeightUpdate(1, "bfloat16", places)))
    assert started.bits == Started(updated).bits != want
    assert started.verbs == ["mapped"] and Started(moe, cache).bits == want


@pytest.mark.parametrize(
    "variable, settings, is_used",
    [
        ("", {}, True),
        ("TRUE ", {}, False),
        ("1", {"weight_cache": True}, True),
        ("1", {"weight_cache_dir": "here"}, True),
        ("", {"weight_cache": False, "weight_cache_dir": "here"}, False),
        ("", {"backend": "triton"}, False),
        ("", {"load_format": "dummy"}, False),
    ],
)
def test_what_switches_it_off(monkeypatch, variable, settings, is_used):
    monkeypatch.setenv("STOKER_NO_WEIGHT_CACHE", variable)
    assert Settings(model="", **settings).uses_weight_cache == is_used
