"""From images in messages to tokens and pictures. transformers' processors are the oracle."""

import base64
import io
import json
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
import pytest
import transformers

from stoker import SamplingParams
from stoker.contract.errors import RequestError
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Settings
from stoker.engine.prepare.defaults import end_tokens
from stoker.engine.prepare.prompts import PromptChecker
from stoker.media import tiles
from stoker.media.fetch import data_url_bytes
from stoker.media.images import SourceImage
from stoker.media.processor import ImageProcessor
from stoker.text.chat.template import ChatTemplate
from stoker.tokenizer.tokenizer import Tokenizer
from support.checkpoints.editing import edit_json
from support.checkpoints.tiny import write_tokenizer
from support.files import SMOLVLM, downloaded, outside_file

MARKERS = ["<|image|>", "<|begin_of_image|>", "<|end_of_image|>"]
IMAGE, BEGIN, END = 258, 259, 260


def noise(width, height, mode="RGB"):
    data = np.random.default_rng(width).bytes(width * height * len(mode))
    return PIL.Image.frombytes(mode, (width, height), data)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def part(image):
    data = image if isinstance(image, bytes) else saved(image, "BMP")
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url}}


class Front:
    """All that happens to a prompt before the worker sees it."""

    def __init__(self, folder, length=100_000, **settings):
        tokenizer, given = Tokenizer(folder), Settings(model="", **settings)
        self.image_processor = ImageProcessor(folder, tokenizer, given)
        self.template = ChatTemplate(folder, tokenizer, self.image_processor, given)
        plan = SimpleNamespace(
            vocab_size=50_000, max_model_len=length, cache_bytes=0, max_image_tokens=None
        )
        formats = self.template.formats
        self.checker = PromptChecker(tokenizer, self.image_processor, formats, given, plan, set())

    def talk(self, messages, **options):
        text, photos = self.template.render(messages)
        return self.checker.check(
            text, SamplingParams(), photos, add_special_tokens=False, **options
        )

    def ask(self, *parts, **options):
        return self.talk([{"role": "user", "content": list(parts)}], **options)


@pytest.fixture
def glm(tmp_path):
    write_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", additional_special_tokens=MARKERS)
    config = {"model_type": "glm5_next", "image_token_id": IMAGE}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    for file in downloaded(SMOLVLM, weights=False).iterdir():
        if file.is_file() and file.suffix != ".safetensors":
            (folder / file.name).write_bytes(file.read_bytes())
    return folder


def pixels_of(tile):
    """[RGB, height, width]"""
    pixels = zlib.decompress(tile.pixels) if tile.compressed else tile.pixels
    array = np.frombuffer(pixels, np.uint8).reshape(tile.height, tile.width, 3)
    return array.transpose(2, 0, 1)


@pytest.mark.parametrize("budget", [{}, {"min_image_tokens": 4, "max_image_tokens": 40}])
@pytest.mark.parametrize(
    "size", [(640, 480), (50, 30), (1, 1), (111, 113), (112, 112), (3, 2000), (3000, 1), (333, 777)]
)
def test_glm_pictures_equal_transformers(glm, size, budget):
    (glm / "processor_config.json").write_text(json.dumps({"image_processor": budget}))
    image = noise(*size)
    prompt = Front(glm).ask(part(image), "What?")
    (tile,) = prompt.image_tiles
    oracle = transformers.Glm5NextImageProcessorPil(**budget)
    want = oracle(image, do_rescale=False, do_normalize=False)
    patches, rows, columns = oracle.patchify(pixels_of(tile), 14, 2, 2)
    assert [1, rows, columns] == list(want["image_grid_thw"][0])
    assert np.array_equal(patches, want["pixel_values"])
    assert (tile.start, tile.tokens) == (8, rows * columns // 4)
    assert prompt.tokens[7:-13] == [BEGIN, *[IMAGE] * tile.tokens, END, *b"\nWhat?"]


@pytest.mark.parametrize("size, tokens", [((1920, 1080), 2691), ((4000, 3000), 7931)])
def test_glm_token_counts_at_real_sizes(glm, size, tokens):
    assert len(Front(glm).image_processor.tiling.expand(size)) == tokens


@pytest.mark.parametrize(
    "sizes, changes",
    [
        ([(640, 480), (31, 777)], {}),
        ([(1, 1)], {"size": {"longest_edge": 512}}),
        ([(3000, 7), (101, 100)], {"size": {"longest_edge": 1025}}),
        ([(640, 480)], {"do_image_splitting": False}),
        ([(700, 300)], {"do_resize": False}),
    ],
)
def test_smolvlm_tokens_and_tiles_equal_transformers(smolvlm, tmp_path, sizes, changes):
    for file in smolvlm.glob("*.json"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    edit_json(tmp_path / "preprocessor_config.json", **changes)
    images = [noise(*size) for size in sizes]
    prompt = Front(tmp_path).ask(*map(part, images), "Compare.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tiler = transformers.Idefics3ImageProcessorPil.from_pretrained(tmp_path)
    content = [{"type": "image"}] * len(images) + [{"type": "text", "text": "Compare."}]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    want = transformers.Idefics3Processor(tiler, tokenizer, image_seq_len=64)(
        text=text, images=images, do_rescale=False, do_normalize=False
    )
    assert prompt.tokens == list(want["input_ids"][0])
    assert np.array_equal([pixels_of(each) for each in prompt.image_tiles], want["pixel_values"][0])
    filled = [each.start + offset for each in prompt.image_tiles for offset in range(each.tokens)]
    assert filled == [place for place, token in enumerate(prompt.tokens) if token == 49190]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(kind, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    data = saved(noise(30, 20), kind, exif=exif)
    photo, want = SourceImage(data), PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
    assert (photo.width, photo.height) == want.size
    assert photo.decode().tobytes() == want.tobytes()


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_resized_by_colours_equals_one_resized_whole(monkeypatch, orientation, mode):
    monkeypatch.setattr("stoker.media.images._STRIP_PIXELS", 500)
    monkeypatch.setattr("stoker.media.images._LARGE_PIXELS", 0)
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    data = saved(noise(67, 45, mode), exif=exif)
    upright = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))).convert("RGBA")
    white = PIL.Image.new("RGBA", upright.size, "white")
    whole = PIL.Image.alpha_composite(white, upright).convert("RGB")
    for size, resample in (((20, 13), 3), ((31, 90), 1), ((100, 100), 3), ((9, 9), 0)):
        want = whole.resize(size, resample).tobytes()
        assert SourceImage(data).resized(size, resample).tobytes() == want


def test_a_repeated_photo_is_decoded_once_and_plain_ones_are_held_compressed(glm, monkeypatch):
    decoded, resized = [], SourceImage.resized
    monkeypatch.setattr(SourceImage, "resized", lambda *args: decoded.append(1) or resized(*args))
    monkeypatch.setattr(tiles, "MAX_UNCOMPRESSED_BYTES", 3 * 280 * 280)
    red, blue = (PIL.Image.new("RGB", (280, 280), colour) for colour in ("red", "blue"))
    shown = [red, blue, noise(280, 280), blue, red]
    made = Front(glm).ask(*map(part, shown)).image_tiles
    assert len(decoded) == 3 and made[0].pixels is made[4].pixels
    assert [each.compressed for each in made] == [False, True, False, True, False]
    for tile, image in zip(made, shown, strict=True):
        assert np.array_equal(pixels_of(tile), np.array(image).transpose(2, 0, 1))


def test_a_very_long_side_is_refused():
    with pytest.raises(RequestError, match="a side of 2000000 pixels; the limit is 1048576"):
        SourceImage(png_declaring(2_000_000, 1))


def palette(colour):
    image = PIL.Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, *colour])
    return image


@pytest.mark.parametrize(
    "data, colour",
    [
        (saved(PIL.Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(PIL.Image.new("RGB", (8, 8), (1, 2, 3)), "WEBP", lossless=True), (1, 2, 3)),
        (saved(PIL.Image.new("L", (8, 8), 77)), (77, 77, 77)),
        (saved(PIL.Image.new("1", (8, 8), 1)), (255, 255, 255)),
        (saved(PIL.Image.new("I;16", (8, 8), 77 * 257)), (77, 77, 77)),
        (saved(palette((9, 8, 7))), (9, 8, 7)),
        (saved(palette((9, 8, 7)), "GIF"), (9, 8, 7)),
        (saved(palette((9, 8, 7)), transparency=1), (255, 255, 255)),
        (saved(PIL.Image.new("RGBA", (8, 8), (0, 0, 255, 51))), (204, 204, 255)),
        (saved(PIL.Image.new("LA", (8, 8), (0, 0))), (255, 255, 255)),
    ],
    ids=lambda value: str(value)[:16],
)
def test_every_kind_of_image_becomes_rgb_on_white(data, colour):
    assert SourceImage(data).decode().getcolors() == [(64, colour)]


def test_data_urls_as_clients_write_them():
    data = bytes(range(250)) * 2002  # decoded in several runs, the last of which needs padding
    for text in (base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")):
        assert data_url_bytes("DATA:image/png;BASE64," + text.decode()) == data
    assert data_url_bytes("data:,a%FF") == b"a\xff"


def png_declaring(width, height):
    data = saved(noise(4, 4))
    chunk = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]


JPEG = saved(noise(64, 64), "JPEG")


@pytest.mark.parametrize(
    "parts, cause",
    [
        ([part(JPEG[: len(JPEG) // 2])], "cut short"),
        ([part(JPEG[:30])], "damaged"),
        ([part(b"")], "not one of PNG"),
        ([part(saved(noise(4, 4), "TIFF"))], "not one of PNG"),
        ([{"type": "image_url", "image_url": "data:image/png;base64,@@@"}], "base64"),
        ([{"type": "image_url", "image_url": {}}], "needs a URL"),
        ([{"type": "image_pil", "image_pil": 7}], "PIL image"),
        ([part(JPEG)] * 3, "At most 2"),
        ([{"type": "video_url", "video_url": {"url": "data:,"}}], "'video_url' parts are not"),
        ([{"type": "input_audio", "input_audio": {}}], "'input_audio' parts are not"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused(glm, parts, cause):
    with pytest.raises(RequestError, match=cause):
        Front(glm, limit_mm_per_prompt={"image": 2}).ask(*parts)


@pytest.mark.parametrize(
    "side, cause", [(50_000, "pixels"), (9000, "9000 by 9000"), (2000, "maximum context length")]
)
def test_sizes_are_refused_from_the_header(glm, monkeypatch, side, cause):
    image = part(png_declaring(side, side))
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    with pytest.raises(RequestError, match=cause):
        Front(glm, length=1000).ask(image)


def test_text_that_spells_the_placeholder_is_plain_text(glm):
    front, spelt = Front(glm), list(b"<|image|>")
    small, wide = part(noise(112, 112)), part(noise(140, 112))
    assert front.ask("a<|image|>b").tokens == [
        256,
        *b"user: a",
        *spelt,
        98,
        257,
        256,
        *b"assistant: ",
    ]
    assert front.checker.check("<|image|>", SamplingParams()).tokens == spelt
    prompt = front.ask("<|image|>", small, "<|image|><|image|>", wide, "<|image|>")
    image_tiles = [[10, BEGIN, *[IMAGE] * count, END, 10] for count in (16, 20)]
    assert prompt.tokens[7:-13] == [
        *spelt,
        *image_tiles[0],
        *spelt,
        *spelt,
        *image_tiles[1],
        *spelt,
    ]
    assert [tile.width for tile in prompt.image_tiles] == [112, 140]


def test_a_tool_or_a_call_may_spell_the_placeholder(glm):
    source = outside_file("reference/configs/glm-5.3-flash.chat_template.jinja").read_text()
    (glm / "chat_template.jinja").write_text(source)
    call = {"id": "a", "function": {"name": "grep", "arguments": {"for": "<|image|>"}}}
    talk = [
        {"role": "assistant", "reasoning": "<|image|>", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": ["<|image|>", part(noise(112, 112))]},
    ]
    front = Front(glm)
    tools = [{"type": "function", "function": {"name": "grep", "description": "<|image|>"}}]
    text, photos = front.template.render(talk, tools=tools)
    prompt = front.checker.check(text, SamplingParams(), photos)
    assert (
        prompt.tokens.count(IMAGE) == 16 and prompt.tokens[prompt.image_tiles[0].start - 1] == BEGIN
    )
    assert bytes(token for token in prompt.tokens if token < 256).count(b"<|image|>") == 4


def test_token_ids_hold_placeholders_only_for_images(glm):
    front = Front(glm)
    photos = front.image_processor.open([noise(112, 112)])
    for tokens in ([1, IMAGE, 2], [1, *[IMAGE] * 16, 2]):
        prompt = front.checker.check(tokens, SamplingParams(), photos)
        assert prompt.tokens == [1, *[IMAGE] * 16, 2] and prompt.image_tiles[0].start == 1
        with pytest.raises(RequestError, match="placeholder"):
            front.checker.check(tokens, SamplingParams())
    with pytest.raises(RequestError, match="placeholder"):
        front.checker.check([IMAGE, 1, *[IMAGE] * 15], SamplingParams(), photos)


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_whole_pictures_in_their_places(glm, side):
    front, parts = Front(glm), [part(noise(112, 112)), "and", part(noise(140, 112))]
    whole, counts = front.ask(*parts), set()
    by_digest = {tile.digest: tile.tokens for tile in whole.image_tiles}
    for most in range(1, len(whole.tokens) + 1):
        prompt = front.ask(*parts, truncate_to=most, truncation_side=side)
        filled = [p.start + n for p in prompt.image_tiles for n in range(by_digest[p.digest])]
        assert filled == [place for place, token in enumerate(prompt.tokens) if token == IMAGE]
        assert most - 20 < len(prompt.tokens) <= most
        counts.add(len(prompt.image_tiles))
    assert counts == {0, 1, 2}


def test_digests_follow_size_and_pixels_and_not_the_file(glm):
    image, blacks = noise(112, 112), [PIL.Image.new("RGB", s) for s in ((112, 140), (140, 112))]
    pil = {"type": "image_pil", "image_pil": image}
    parts = [part(image), part(saved(image)), pil, part(image.rotate(90)), *map(part, blacks)]
    digests = [tile.digest for tile in Front(glm).ask(*parts).image_tiles]
    assert len({*digests[:3]}) == 1 and len({*digests}) == 4


def test_pictures_follow_tool_results_that_the_template_reorders(glm):
    source = outside_file("reference/configs/glm-5.3-flash.chat_template.jinja").read_text()
    (glm / "chat_template.jinja").write_text(source)
    calls = [{"id": name, "function": {"name": "look", "arguments": {}}} for name in "ab"]
    prompt = Front(glm).talk(
        [
            {"role": "user", "content": ["See", part(noise(112, 112)), "this."]},
            {"role": "assistant", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "b", "content": [part(noise(168, 112))]},
            {"role": "tool", "tool_call_id": "a", "content": [part(noise(140, 112))]},
        ]
    )
    assert "See<|begin_of_image|><|image|><|end_of_image|>this." in prompt.text
    assert [tile.width for tile in prompt.image_tiles] == [112, 140, 168]


def test_a_template_that_only_loops_gets_lists(glm):
    loop = "{% for m in messages %}{% for p in m.content %}[{{ p.text }}]{% endfor %}{% endfor %}"
    (glm / "chat_template.jinja").write_text(loop)
    assert Front(glm).talk([{"role": "user", "content": "hi"}]).text == "[hi]"


def test_models_that_do_not_see_say_so(glm):
    with pytest.raises(RequestError, match="turned off"):
        Front(glm, limit_mm_per_prompt={"image": 0}).ask(part(JPEG))
    edit_json(glm / "config.json", model_type="qwen3_5")
    with pytest.raises(RequestError, match="'qwen3_5' models"):
        Front(glm).ask(part(JPEG))


def test_end_tokens_under_text_config(glm):
    edit_json(glm / "config.json", text_config={"eos_token_id": [3, 4]})
    assert end_tokens(ModelFiles.of(glm), Tokenizer(None)) == {3, 4}
