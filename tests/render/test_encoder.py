"""Reusing pieces and words gives exactly the tokens of the whole text, on every kind of tokenizer."""

import functools
import random

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre
from transformers import PreTrainedTokenizerFast

from tests.render.kit import TEMPLATES, Kit, reply, user
from trainer.data.render import words
from trainer.data.render.tokenizing import Batch, Encoder

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
SPECIAL = ["<|im_start|>", "<|im_end|>"]
ATOMS = [
    *SPECIAL,
    *[
        "the",
        "The",
        "cat",
        "'s",
        "12",
        "3456",
        ".",
        "!?",
        "/",
        "<",
        "|>",
        "x<|im",
        "é",
        "e\u0301",
        "中文",
        "🙂",
    ],
    *[" ", " ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\x1f", "\x85", "\u3000", SPACE],
]
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTES, RAW_BYTES = (
    pre.ByteLevel(add_prefix_space=False),
    pre.ByteLevel(add_prefix_space=False, use_regex=False),
)
LEGACY = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
# name -> (normalizer, pre-tokenizer, flags of the special tokens, whether words are reused)
KINDS = {
    "gpt2": (None, BYTES, {}, True),
    "digits": (None, pre.Sequence([pre.Digits(individual_digits=True), BYTES]), {}, True),
    "qwen": (
        normalizers.NFC(),
        pre.Sequence([pre.Split(Regex(QWEN_SPLIT), "isolated"), RAW_BYTES]),
        {},
        True,
    ),
    "no_normalizers": (normalizers.Sequence([]), BYTES, {}, True),
    "prefix_space": (None, pre.ByteLevel(add_prefix_space=True), {}, True),
    "merges_across_words": (None, RAW_BYTES, {}, False),
    "lstrip": (None, BYTES, {"lstrip": True}, True),
    "rstrip": (None, BYTES, {"rstrip": True}, False),
    "single_word": (None, BYTES, {"single_word": True}, True),
    "overlapping": (None, BYTES, {}, True),
    "sp_first": (None, pre.Metaspace(prepend_scheme="first", split=False), {}, False),
    "sp_always": (None, pre.Metaspace(prepend_scheme="always", split=False), {}, False),
    "sp_split": (None, pre.Metaspace(prepend_scheme="first", split=True), {}, True),
    "sp_legacy": (LEGACY, None, {}, False),
    "sp_legacy_rstrip": (LEGACY, None, {"rstrip": True}, False),
    "sp_legacy_normalized": (LEGACY, None, {"normalized": True}, False),
    "sp_gemma": (normalizers.Replace(" ", SPACE), pre.Split(" ", "merged_with_previous"), {}, False),
}


def texts(seed, count, atoms=ATOMS):
    rng = random.Random(seed)
    return ["".join(rng.choices(atoms, k=rng.randint(1, 25))) for _ in range(count)]


@functools.cache
def trained(kind):
    normalizer, pre_tokenizer, flags, _ = KINDS[kind]
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    core.normalizer, core.pre_tokenizer = normalizer, pre_tokenizer
    alphabet = [*pre.ByteLevel.alphabet(), *map(chr, range(10, 127))]
    trainer = trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=alphabet, special_tokens=["<unk>"], show_progress=False
    )
    core.train_from_iterator(texts(0, 300, ATOMS[len(SPECIAL) :]), trainer)
    core.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.Fuse()])
    core.add_special_tokens([AddedToken(text, **{"normalized": False} | flags) for text in SPECIAL])
    if kind == "overlapping":
        core.add_special_tokens([".<|im_", "<|im_end|>\n"])
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATES["qwen2_5"])


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_equal_the_whole(kind, monkeypatch):
    monkeypatch.setattr(words, "_MAX_CHARACTERS", 15_000)  # so that the word cache is both reused and emptied
    tokenizer = trained(kind)
    assert words.breaks_at_words(tokenizer.backend_tokenizer) == KINDS[kind][3]
    encoder = Encoder(tokenizer, "".join(SPECIAL))
    for seed in range(1, 5):
        batch, batch_texts = Batch(encoder), texts(seed, 400)
        spans = [batch.add([text]) for text in batch_texts]
        batch.run()
        whole = tokenizer(batch_texts, add_special_tokens=False)["input_ids"]
        assert [np.concatenate(batch.arrays(span)).tolist() for span in spans] == whole


@pytest.mark.parametrize("kind", ["sp_first", "sp_always", "sp_split", "sp_legacy", "sp_gemma"])
@pytest.mark.parametrize("answer", ["The cat", " The cat", "\nThe cat"])
def test_a_target_gains_no_leading_space(kind, answer):
    kit = Kit(trained(kind))
    [turn] = kit.turns([user("the cat"), reply(answer)])
    assert kit.target(turn) == f"{answer}<|im_end|>"
    prompt = kit.tokenizer.apply_chat_template([user("the cat")], add_generation_prompt=True)["input_ids"]
    assert turn.tokens[~turn.trained].tolist() == prompt


@pytest.mark.parametrize("kind", ["sp_first", "sp_legacy", "sp_legacy_rstrip"])
def test_a_target_after_a_special_token_is_tokenized_as_in_the_whole_chat(kind):
    ending = "{{ '<|im_start|>' if loop.first else '<|im_end|>' }}"
    template = "{% for m in messages %}{{ m.content }}" + ending + "{% endfor %}"
    kit, chat = Kit(trained(kind), chat_template=template), [user("the cat"), reply("The cat")]
    [turn] = kit.turns(chat)
    assert turn.tokens.tolist() == kit.tokenizer.apply_chat_template(chat, chat_template=template)["input_ids"]


def test_a_target_does_not_merge_with_its_context():
    kit = Kit(trained("qwen"))
    [turn] = kit.turns([user("the cat"), reply("\nThe cat")])
    encode = kit.tokenizer.encode
    assert encode("\n\n") != encode("\n") * 2
    assert turn.tokens[turn.trained].tolist() == encode("\nThe cat<|im_end|>")


def test_role_colon_tokenizes_headers_and_texts_separately():
    kit = Kit(trained("gpt2"), renderer="role_colon")
    [turn] = kit.turns([user("the cat"), reply("The cat")])
    parts = ["User:", " the cat\n\n", "Assistant:", " The cat\n\n", "User:"]
    assert turn.tokens.tolist() == [token for part in parts for token in kit.tokenizer.encode(part)]
    assert turn.tokens.tolist() != kit.tokenizer.encode("".join(parts))


def test_truncation_left_on_in_the_tokenizer_is_ignored():
    kit = Kit(trained("sp_first"))
    kit.tokenizer("the cat", truncation=True, max_length=2)
    assert kit.targets([user("Q"), reply("A long answer")]) == ["A long answer<|im_end|>"]


@pytest.mark.parametrize("kind", ["qwen", "sp_first"])
@pytest.mark.parametrize("options", [{"chat_template": TEMPLATES["qwen3_5_think"]}, {"renderer": "role_colon"}])
def test_a_long_chat_is_not_tokenized_from_its_start_for_every_turn(kind, options, monkeypatch):
    read, whole = [], Encoder._whole
    monkeypatch.setattr(Encoder, "_whole", lambda self, batch: read.extend(batch) or whole(self, batch))
    chat = []
    for n in range(100):
        chat += [user(f"Question{n}" * 10), reply(f"Answer{n}" * 10, f"Thought{n}" * 10)]
    turns = Kit(trained(kind), **options).turns(chat)
    assert len(turns) == 100
    # A reply is read as a target and once more as history. From the start each time, this would be 35 times.
    assert sum(map(len, read)) < 2 * sum(len(m["content"] + m.get("reasoning_content", "")) for m in chat)
