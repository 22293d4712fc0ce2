"""Tiny random encoders, rerankers and sentence-transformers folders, written by the libraries themselves."""

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

from tests.support.tiny_models import CORPUS, SHAPES, VOCAB_SIZE, write_tokenizer

CONTEXT = 64
SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
MODERN_IDS = dict.fromkeys(
    ["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id", "pad_token_id"], 0
)
SETTINGS = {
    "bert": {**SHAPE, "max_position_embeddings": CONTEXT},
    "xlm-roberta": {**SHAPE, "max_position_embeddings": CONTEXT + 2, "type_vocab_size": 1},
    "modernbert": {**SHAPE, **MODERN_IDS, "max_position_embeddings": CONTEXT, "local_attention": 12},
    "qwen3": {**SHAPES["qwen3"], "head_dim": 16, "pad_token_id": 0},
}
SETTINGS["roberta"] = SETTINGS["xlm-roberta"]
WORDS = sorted({word for line in CORPUS for word in line.replace(",", "").split()})
LETTERS = [*"abcdefghijklmnopqrstuvwxyz.,?[]<>/:"]


def word_piece():
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    pieces = dict.fromkeys([*specials, *LETTERS, *WORDS, *(f"##{letter}" for letter in LETTERS)])
    tokenizer = Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.decoder = decoders.WordPiece()
    names = dict(zip(["pad_token", "unk_token", "cls_token", "sep_token"], specials, strict=True))
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_input_names=inputs, **names)


def unigram():
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    scored = [(each, 0.0) for each in specials] + [(each, -9.0) for each in ["▁", *LETTERS]]
    tokenizer = Tokenizer(models.Unigram(scored + [(f"▁{word}", -5.0) for word in WORDS], unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.decoder = decoders.Metaspace()
    names = dict(zip(["bos_token", "pad_token", "eos_token", "unk_token"], specials, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)


def ending_bpe(folder):
    """Like Qwen3-Embedding's, it ends every text with its padding token."""
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = "<|endoftext|>"
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", f"$A $B {end}", [(end, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=end)


def write_encoder(folder, family, kind=AutoModel, **config):
    """Writes a checkpoint and a tokenizer, and returns the model."""
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(family, vocab_size=VOCAB_SIZE, **SETTINGS[family] | config))
    with torch.no_grad():
        # Far from the usual initial values, so that a dropped bias or norm shows.
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.12 if parameter.ndim >= 2 else 0.2)
    model.save_pretrained(folder)
    tokenizer = (
        ending_bpe(folder) if family == "qwen3" else unigram() if "roberta" in family else word_piece()
    )
    tokenizer.save_pretrained(folder)
    return model.eval()


def write_embedder(folder, family, modules, max_seq_length=None, do_lower_case=False, **options):
    """`modules` follow the transformer. Returns the SentenceTransformer."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Transformer

    write_encoder(folder, family)
    first = Transformer(str(folder), max_seq_length=max_seq_length or CONTEXT, do_lower_case=do_lower_case)
    model = SentenceTransformer(modules=[first, *modules], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model
