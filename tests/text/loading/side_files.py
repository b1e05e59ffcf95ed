"""Generates model folders: a small vocabulary, under side files of every age and habit."""

import functools
import json
import random

from tests.tokenizer_files import folder

# The real model whose vocabulary, cut short, suits each class.
BASE_OF_CLASS = {
    "BertTokenizer": "bert",
    "CodeGenTokenizer": "smollm2",
    "ConvBertTokenizer": "bert",
    "DebertaTokenizer": "smollm2",
    "ErgoTokenizer": "demo",
    "FNetTokenizer": "t5",
    "NoSuchTokenizer": "demo",
    "ParakeetTokenizer": "demo",
    "Siglip2Tokenizer": "demo",
    "CohereTokenizer": "smollm2",
    "DistilBertTokenizer": "bert",
    "GemmaTokenizer": "demo",
    "GPT2Tokenizer": "smollm2",
    "GPTNeoXTokenizer": "smollm2",
    "LlamaTokenizer": "demo",
    "MPNetTokenizer": "bert",
    "PreTrainedTokenizer": "demo",
    "Qwen2Tokenizer": "smollm2",
    "Qwen3_5Tokenizer": "smollm2",
    "RobertaTokenizer": "smollm2",
    "T5Tokenizer": "t5",
    "XLMRobertaTokenizer": "t5",
}
NEW_TOKENS = ["<A>", "<B>", "[C]", "<|d|>", "Ee", "<mask>", "</s>"]
SWITCHES = [
    "add_prefix_space",
    "legacy",
    "do_lower_case",
    "strip_accents",
    "tokenize_chinese_chars",
]
SIZE = 2500
MARK = "\ue000"


@functools.cache
def _small_tokenizer(name):
    tokenizer = json.loads((folder(name) / "tokenizer.json").read_bytes())
    model = tokenizer["model"]
    if isinstance(model["vocab"], list):
        del model["vocab"][SIZE:]
    else:
        vocab = model["vocab"] = {token: at for token, at in model["vocab"].items() if at < SIZE}
    if "merges" in model:
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
        model["merges"] = [[a, b] for a, b in pairs if {a, b, a + b} <= vocab.keys()]
    tokenizer["added_tokens"] = [token for token in tokenizer["added_tokens"] if token["id"] < SIZE]
    return json.dumps(tokenizer)


def write_model(target, class_name, seed):
    rng = random.Random(f"{class_name} {seed}")
    tokenizer = json.loads(_small_tokenizer(BASE_OF_CLASS[class_name]))
    added, size = tokenizer["added_tokens"], len(tokenizer["model"]["vocab"])

    def some(items, share=0.3):
        return [item for item in items if rng.random() < share]

    def flagged(text):
        flags = {"lstrip": rng.random() < 0.3, "rstrip": False, "single_word": False}
        return {"content": text, "normalized": rng.random() < 0.2, **flags}

    def token(**more):
        text = rng.choice([*NEW_TOKENS, added[0]["content"], added[1]["content"]])
        return text if rng.random() < 0.7 else flagged(text) | more

    def special_tokens(**more):
        roles = some(["bos_token", "pad_token", "mask_token", "cls_token", "image_token", "boi_token"])
        listed = {
            key: some(NEW_TOKENS) for key in some(["additional_special_tokens", "extra_special_tokens"])
        }
        named = {"extra_special_tokens": {"audio_token": "<A>"}} if rng.random() < 0.15 else {}
        return {role: token(**more) for role in roles} | listed | named

    fresh = [text for text in NEW_TOKENS[:5] if rng.random() < 0.5]
    added += [{"id": size + at, "special": at % 2 == 0, **flagged(text)} for at, text in enumerate(fresh[:2])]
    only_beside = {text: size + 2 + at for at, text in enumerate(fresh[2:])}
    config = {"tokenizer_class": class_name + rng.choice(["", "Fast"]), "extra_ids": 3}
    config |= {switch: rng.random() < 0.5 for switch in some([*SWITCHES, "add_bos_token", "add_eos_token"])}
    config |= {"split_special_tokens": True} if seed % 6 == 5 else {}
    config |= special_tokens(__type="AddedToken")
    files = {"tokenizer.json": tokenizer, "tokenizer_config.json": config}
    if rng.random() < 0.5:
        listed = {t["id"]: {key: t[key] for key in t if key != "id"} for t in some(added, 0.9)}
        listed |= {at: {"special": False, **flagged(text)} for text, at in only_beside.items()}
        config["added_tokens_decoder"] = {at: t | {"lstrip": rng.random() < 0.1} for at, t in listed.items()}
    for name, content in some(
        [("special_tokens_map.json", special_tokens()), ("added_tokens.json", only_beside)], 0.6
    ):
        files[name] = content
    for model_type in some([rng.choice(["llama", "mistral", "gpt2"])]):
        files["config.json"] = {"model_type": model_type}

    target.mkdir()
    for name, content in files.items():
        (target / name).write_text(json.dumps(content))
    return target


def write_marked_model(target, class_name, base):
    """Its normalizer turns MARK into "a", which shows whether a class keeps the file's pipeline."""
    replace = {"type": "Replace", "pattern": {"String": MARK}, "content": "a"}
    target.mkdir()
    (target / "tokenizer.json").write_text(
        json.dumps(json.loads(_small_tokenizer(base)) | {"normalizer": replace})
    )
    (target / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": class_name}))
    return target
