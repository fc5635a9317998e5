"""Builders of minimal transformers models. Each returns a model and its keyword inputs."""

import pytest
import torch

from ..support.tensors import make_random_tensor

transformers = pytest.importorskip("transformers")

TOKENS = torch.arange(3, 35).view(2, 16)
PADDING = (torch.arange(16) < torch.tensor([[16], [11]])).long()


def _get_encoder_decoder_config(p):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    per_stack = {
        f"{stack}_{name}": n for stack in ("encoder", "decoder") for name, n in sizes.items()
    }
    rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), p)
    return {"vocab_size": 40, "d_model": 16, "pad_token_id": 0, **per_stack, **rates}


def make_bert(p=0.1, **options):
    rates = {"hidden_dropout_prob": p, "attention_probs_dropout_prob": p}
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=40, num_hidden_layers=2, **sizes, **rates | options)
    return transformers.BertModel(config), {"input_ids": TOKENS, "attention_mask": PADDING}


def make_gpt2(p=0.1):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), p)
    config = transformers.GPT2Config(
        vocab_size=40, n_embd=16, n_layer=2, n_head=2, use_cache=False, **rates
    )
    return transformers.GPT2Model(config), {"input_ids": TOKENS}


def make_llama(p=0.1):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_dropout": p}
    config = transformers.LlamaConfig(
        vocab_size=40, hidden_size=32, intermediate_size=32, num_hidden_layers=2, **heads
    )
    return transformers.LlamaModel(config), {"input_ids": TOKENS, "use_cache": False}


def make_t5(p=0.1):
    config = transformers.T5Config(
        vocab_size=40, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, dropout_rate=p
    )
    inputs = {"input_ids": TOKENS, "attention_mask": PADDING, "decoder_input_ids": TOKENS}
    return transformers.T5Model(config), {**inputs, "use_cache": False}


def make_bart(p=0.1, **options):
    config = transformers.BartConfig(**_get_encoder_decoder_config(p), **options)
    model = transformers.BartModel(config)
    return model, {"input_ids": TOKENS, "attention_mask": PADDING, "use_cache": False}


def make_whisper(p=0.1, **options):
    audio_sizes = {"num_mel_bins": 4, "max_source_positions": 16}
    config = transformers.WhisperConfig(**audio_sizes, **_get_encoder_decoder_config(p), **options)
    inputs = {"input_features": make_random_tensor((2, 4, 32)), "decoder_input_ids": TOKENS}
    return transformers.WhisperModel(config), {**inputs, "use_cache": False}


def compute_hidden_states(model, inputs):
    return model(**inputs).last_hidden_state
