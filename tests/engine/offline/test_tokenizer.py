"""`get_tokenizer` gives transformers' tokenizer, or without transformers one that acts like it."""

import sys

import pytest
import transformers

from stoker.renderers.hf import resolve_chat_template
from stoker.tokenizers import get_tokenizer
from support.checkpoints import encoders
from support.checkpoints.editing import edit_json
from support.files import SMOL, downloaded
from support.marks import full

TEXTS = ["Hello, wörld! </s>", "a"]
TALK = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]
TEMPLATE = "{{ eos_token }}{% for m in messages %}[{{ m.content | trim }}{{ own }}]{% endfor %}"


def light_tokenizer(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        return get_tokenizer(folder)


def answers(tokenizer):
    tokenizer.pad_token = "a"
    ids = tokenizer.encode(TEXTS[0])
    chat = {"chat_template": None if tokenizer.chat_template else TEMPLATE, "own": "!"}
    return {
        "ids": [ids, tokenizer.encode("a", add_special_tokens=False)],
        "batch": [tokenizer(TEXTS).input_ids, tokenizer(TEXTS)["attention_mask"]],
        "cut": tokenizer(TEXTS, truncation=True, max_length=4)["input_ids"],
        "decoded": [
            tokenizer.decode(ids),
            tokenizer.decode(ids[1]),
            tokenizer.decode([ids, ids[:2]]),
            tokenizer.batch_decode([ids], skip_special_tokens=True),
        ],
        "pieces": [tokenizer.tokenize(TEXTS[0]), tokenizer.convert_ids_to_tokens(ids)],
        "found": tokenizer.convert_tokens_to_ids(["a", "no such token"]),
        "named": [
            tokenizer.eos_token,
            tokenizer.eos_token_id,
            tokenizer.sep_token_id,
            tokenizer.pad_token_id,
        ],
        "special": sorted(tokenizer.all_special_ids),
        "sizes": [len(tokenizer), tokenizer.vocab_size],
        "vocabulary": tokenizer.get_vocab(),
        "template": resolve_chat_template(tokenizer, None, None),
        "name": tokenizer.name_or_path,
        "chat": tokenizer.apply_chat_template(
            [TALK, TALK[:1]], tokenize=False, add_generation_prompt=True, **chat
        ),
        "continued": tokenizer.apply_chat_template(TALK, continue_final_message=True, **chat)[
            "input_ids"
        ],
        "chat ids": tokenizer.apply_chat_template(TALK, return_dict=False, **chat),
    }


@pytest.mark.parametrize("kind", ["decoder", "encoder", full("real")])
def test_the_light_tokenizer_gives_what_transformers_gives(kind, tiny, tmp_path):
    if kind == "encoder":
        encoders.write_encoder(tmp_path, "modernbert")
        edit_json(tmp_path / "tokenizer_config.json", extra_special_tokens=["<extra>"])
    folder = downloaded(SMOL) if kind == "real" else {"decoder": tiny, "encoder": tmp_path}[kind]
    real, light = get_tokenizer(folder), light_tokenizer(folder)
    assert isinstance(real, transformers.PreTrainedTokenizerBase) and type(light) is not type(real)
    assert answers(light) == answers(real)


def test_the_light_tokenizer_names_what_it_lacks(tiny):
    light = light_tokenizer(tiny)
    with pytest.raises(ValueError, match="return_tensors needs transformers"):
        light("a", return_tensors="pt")
    with pytest.raises(ValueError, match="padding needs transformers"):
        light.apply_chat_template(TALK, padding=True)
    with pytest.raises(AttributeError, match="save_pretrained needs transformers"):
        light.save_pretrained("anywhere")


def test_a_models_tokenizer_gives_its_ids_and_changing_it_changes_no_request(llm):
    tokenizer = llm.get_tokenizer()
    assert tokenizer is llm.get_tokenizer()
    ids = tokenizer.encode(TEXTS[0])
    tokenizer(TEXTS[0], truncation=True, max_length=2)
    assert llm.generate(TEXTS[0], use_tqdm=False)[0].prompt_token_ids == ids
