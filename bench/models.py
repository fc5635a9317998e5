"""Models as their own libraries construct them, with random weights, at a given size and rate."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .training import Task
from .workloads.workload import import_lazily

peft, transformers = import_lazily("peft"), import_lazily("transformers")


@dataclasses.dataclass(frozen=True)
class TransformerSize:
    width: int
    head_count: int
    layer_count: int  # An encoder-decoder model has this many layers on each side.
    vocab_size: int
    batch_size: int
    length: int
    target_length: int | None = None  # The decoder's length, if it is below `length`.


def create_tokens(size: TransformerSize) -> Tensor:
    return torch.randint(3, size.vocab_size, (size.batch_size, size.length))


def _create_text_inputs(size: TransformerSize, padded: bool) -> dict[str, Tensor]:
    """With `padded`, sequence lengths decrease linearly to half of `size.length`."""
    tokens = create_tokens(size)
    inputs = {"input_ids": tokens, "labels": tokens[:, : size.target_length].contiguous()}
    if padded:
        lengths = torch.linspace(size.length, size.length // 2, size.batch_size)
        inputs["attention_mask"] = (torch.arange(size.length) < lengths[:, None]).long()
    return inputs


def _create_transformers_task(model: nn.Module, inputs: dict[str, Tensor]) -> Task:
    return Task(model, lambda model: model(**inputs).loss)


def create_classification_task(model: nn.Module, x: Tensor) -> Task:
    labels = torch.randint(10, x.shape[:1])
    return Task(model, lambda model: F.cross_entropy(model(x), labels))


def build_bert(
    size: TransformerSize, p: float, padded: bool = True, classifier: bool = False
) -> Task:
    config = transformers.BertConfig(
        vocab_size=size.vocab_size,
        hidden_size=size.width,
        intermediate_size=4 * size.width,
        num_attention_heads=size.head_count,
        num_hidden_layers=size.layer_count,
        hidden_dropout_prob=p,
        attention_probs_dropout_prob=p,
        use_cache=False,
    )
    inputs = _create_text_inputs(size, padded)
    if not classifier:
        return _create_transformers_task(transformers.BertForMaskedLM(config), inputs)
    inputs["labels"] = torch.randint(2, (size.batch_size,))
    return _create_transformers_task(transformers.BertForSequenceClassification(config), inputs)


def build_gpt2(size: TransformerSize, p: float) -> Task:
    config = transformers.GPT2Config(
        vocab_size=size.vocab_size,
        n_embd=size.width,
        n_layer=size.layer_count,
        n_head=size.head_count,
        use_cache=False,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), p),
    )
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # Otherwise it logs a warning, which breaks a compiled graph.
    return _create_transformers_task(model, _create_text_inputs(size, padded=False))


def build_t5(size: TransformerSize, p: float, feed_forward: str = "relu") -> Task:
    config = transformers.T5Config(
        vocab_size=size.vocab_size,
        d_model=size.width,
        d_ff=4 * size.width,
        num_layers=size.layer_count,
        num_heads=size.head_count,
        dropout_rate=p,
        feed_forward_proj=feed_forward,
        decoder_start_token_id=0,
        use_cache=False,
    )
    model = transformers.T5ForConditionalGeneration(config)
    return _create_transformers_task(model, _create_text_inputs(size, padded=True))


def _get_encoder_decoder_options(size: TransformerSize, p: float) -> dict[str, Any]:
    """Returns the configuration arguments that BART and Whisper share."""
    options: dict[str, Any] = {"vocab_size": size.vocab_size, "d_model": size.width}
    for side in "encoder", "decoder":
        options[f"{side}_layers"] = size.layer_count
        options[f"{side}_attention_heads"] = size.head_count
        options[f"{side}_ffn_dim"] = 4 * size.width
    options |= dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), p)
    return options | {"pad_token_id": 1, "decoder_start_token_id": 1, "use_cache": False}


def build_bart(size: TransformerSize, p: float) -> Task:
    config = transformers.BartConfig(**_get_encoder_decoder_options(size, p))
    model = transformers.BartForConditionalGeneration(config)
    return _create_transformers_task(model, _create_text_inputs(size, padded=True))


def build_whisper(size: TransformerSize, p: float) -> Task:
    options = _get_encoder_decoder_options(size, p)
    config = transformers.WhisperConfig(max_source_positions=size.length, **options)
    features = torch.randn(size.batch_size, 80, 2 * size.length)
    inputs = {"input_features": features, "labels": create_tokens(size)}
    return _create_transformers_task(transformers.WhisperForConditionalGeneration(config), inputs)


class _NanoGPTBlock(nn.Module):
    def __init__(self, size: TransformerSize, p: float) -> None:
        super().__init__()
        width, self.head_count, self.p = size.width, size.head_count, p
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out_proj = nn.Linear(width, width)
        feed_forward = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *feed_forward)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        p = self.p if self.training else 0.0
        attention = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)
        x = x + F.dropout(self.out_proj(attention.transpose(1, 2).flatten(2)), p)
        return x + F.dropout(self.mlp(x), p)


def _create_language_model_task(size: TransformerSize, *layers: nn.Module) -> Task:
    """Adds a token embedding before `layers` and an output head after them."""
    head = nn.LayerNorm(size.width), nn.Linear(size.width, size.vocab_size)
    model = nn.Sequential(nn.Embedding(size.vocab_size, size.width), *layers, *head)
    tokens = create_tokens(size)
    return Task(model, lambda model: F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()))


def build_nanogpt(size: TransformerSize, p: float) -> Task:
    blocks = [_NanoGPTBlock(size, p) for _ in range(size.layer_count)]
    return _create_language_model_task(size, nn.Dropout(p), *blocks)


def create_encoder(size: TransformerSize, p: float, activation: str) -> nn.Module:
    layer = nn.TransformerEncoderLayer(
        size.width, size.head_count, 4 * size.width, p, activation, batch_first=True
    )
    return nn.TransformerEncoder(layer, size.layer_count)


def build_encoder(size: TransformerSize, p: float, activation: str = "relu") -> Task:
    return _create_language_model_task(size, create_encoder(size, p, activation))


def create_lora_model(
    size: TransformerSize, p: float, ffn_width: int, kv_head_count: int
) -> nn.Module:
    """Creates a bfloat16 Llama with no output head, and rank-16 adapters on all linear layers."""
    config = transformers.LlamaConfig(
        vocab_size=size.vocab_size,
        hidden_size=size.width,
        intermediate_size=ffn_width,
        num_hidden_layers=size.layer_count,
        num_attention_heads=size.head_count,
        num_key_value_heads=kv_head_count,
        use_cache=False,
    )
    lora_config = peft.LoraConfig(r=16, lora_dropout=p, target_modules="all-linear")
    return peft.get_peft_model(transformers.LlamaModel(config).bfloat16(), lora_config)
