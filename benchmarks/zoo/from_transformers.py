"""transformers' models of text, sound and images."""

import torch.nn.functional as F
import transformers

import raytrain
from benchmarks.zoo.case import ADAMW, SGD, case
from benchmarks.zoo.datasets import (
    CLASSES,
    IGNORED,
    VOCABULARY,
    Captions,
    CentredObjects,
    MaskedTexts,
    PackedTexts,
    Pixels,
    Segments,
    Spectrograms,
    Texts,
    Translations,
    Waveforms,
)

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_DECODER = {**_TOKENS, **_LAYERS, "num_key_value_heads": 1, "use_cache": False}
_T5 = {**_TOKENS, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
_ENCODER_DECODER = {"d_model": 32} | {
    f"{half}_{key}": value
    for half in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 48}.items()
}


class NextToken(raytrain.Task):
    """Trains a causal model, whose loss is a mean over all labels but each text's first."""

    def loss(self, rows):
        return raytrain.Loss.mean(self.model(**rows).loss, (rows["labels"][:, 1:] != IGNORED).sum())


class PerLabel(raytrain.Task):
    """Trains a model whose loss is a mean over its labels."""

    def loss(self, rows):
        return raytrain.Loss.mean(self.model(**rows).loss, (rows["labels"] != IGNORED).sum())


class PerImage(raytrain.Task):
    """Trains a model whose loss is a mean over its images."""

    def loss(self, rows):
        return raytrain.Loss.mean(self.model(**rows).loss, len(rows["pixel_values"]))


class Contrastive(raytrain.Task):
    """Trains a model to tell which text of a slice belongs to which image."""

    def loss(self, rows):
        return raytrain.Loss.mean(self.model(**rows, return_loss=True).loss, len(rows["pixel_values"]))


class MaskedWordsOnly(raytrain.Task):
    """Leaves out BERT's loss on the next sentence, so that its pooler gets no gradient."""

    def loss(self, rows):
        logits = self.model(rows["input_ids"], rows["attention_mask"]).prediction_logits
        total = F.cross_entropy(logits.flatten(0, 1), rows["labels"].flatten(), reduction="sum")
        return raytrain.Loss(total, (rows["labels"] != IGNORED).sum())


def _create(name, **options):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**options))


@case(MaskedWordsOnly, MaskedTexts, ADAMW, size=12)
def bert_unused_pooler():
    return _create("BertForPreTraining", **_TOKENS, **_LAYERS, max_position_embeddings=16)


@case(NextToken, Texts, ADAMW, size=12)
def gpt2_reentrant_checkpoint():
    model = _create("GPT2LMHeadModel", **_TOKENS, n_embd=32, n_layer=2, n_head=2, n_positions=16, use_cache=False)
    model.activation_checkpointing_enable({"use_reentrant": True})
    return model


@case(NextToken, Texts, ADAMW, size=12)
def llama_checkpointed():
    model = _create("LlamaForCausalLM", **_DECODER, attention_dropout=0.1)
    model.activation_checkpointing_enable({"use_reentrant": False})
    return model


@case(NextToken, PackedTexts, ADAMW, size=24)
def llama_dynamic_rotary():
    """Its texts are longer than its positions, so it replaces a buffer, and notes their length in an attribute."""
    rotary = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    return _create("LlamaForCausalLM", **_DECODER, max_position_embeddings=8, rope_parameters=rotary)


@case(NextToken, Texts, ADAMW, size=12)
def phi3_long_rotary():
    """It switches the frequencies in a buffer by the length of each slice."""
    rotary = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    lengths = {"max_position_embeddings": 40, "original_max_position_embeddings": 10}
    return _create("Phi3ForCausalLM", **_DECODER, **lengths, rope_parameters=rotary)


@case(NextToken, Texts, ADAMW, size=12)
def mixtral():
    routing = {"output_router_logits": True, "router_aux_loss_coef": 0.1, "router_jitter_noise": 0.1}
    return _create("MixtralForCausalLM", **_DECODER, num_local_experts=8, **routing)


@case(PerLabel, Translations, ADAMW, size=5)
def switch_unused_experts():
    """Each expert is a module of its own, and a step has too few tokens to reach all 32."""
    sparse = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_decoder_layers": 2}
    return _create("SwitchTransformersForConditionalGeneration", **_T5 | {"d_ff": 8}, **sparse, num_experts=32)


@case(NextToken, Texts, ADAMW, size=8)
def mamba():
    return _create("MambaForCausalLM", **_TOKENS, hidden_size=16, state_size=4, num_hidden_layers=2, use_cache=False)


@case(NextToken, Texts, SGD, size=8)
def mamba2():
    sizes = {"hidden_size": 16, "state_size": 4, "num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 4}
    return _create("Mamba2ForCausalLM", **_TOKENS, **sizes, num_hidden_layers=2, use_cache=False)


@case(NextToken, Texts, ADAMW, size=8)
def rwkv():
    """It divides some weights in place when it is evaluated, and multiplies them back when it trains again."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "context_length": 8}
    return _create("RwkvForCausalLM", **_TOKENS, **sizes, rescale_every=1, use_cache=False)


@case(PerLabel, MaskedTexts, ADAMW, size=12)
def esm():
    positions = {"position_embedding_type": "rotary", "max_position_embeddings": 16}
    return _create("EsmForMaskedLM", **_TOKENS, **_LAYERS, **positions, mask_token_id=3, token_dropout=True)


@case(PerLabel, Translations, ADAMW, size=12)
def m2m_growing_positions():
    """Its buffer of positions grows to fit the longest text so far."""
    return _create("M2M100ForConditionalGeneration", **_TOKENS, **_ENCODER_DECODER, max_position_embeddings=4)


@case(PerLabel, Translations, ADAMW, size=10)
def t5():
    return _create("T5ForConditionalGeneration", **_T5)


@case(PerLabel, Translations, SGD, size=10)
def bart_layerdrop():
    """It drops layers so often that whole steps pass without one."""
    drops = {"encoder_layerdrop": 0.7, "decoder_layerdrop": 0.5}
    return _create("BartForConditionalGeneration", **_TOKENS, **_ENCODER_DECODER, **drops, max_position_embeddings=16)


@case(PerLabel, Waveforms, ADAMW, size=800)
def wav2vec2():
    """It has weight norm and LayerDrop, and draws its masks from NumPy."""
    features = {"conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 4)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    noise = {"layerdrop": 0.5, "mask_time_prob": 0.2, "mask_time_length": 2}
    return _create("Wav2Vec2ForCTC", **_TOKENS, **_LAYERS, **features, **positions, **noise, ctc_loss_reduction="mean")


@case(PerLabel, Spectrograms, ADAMW, size=24)
def whisper():
    sizes = {"num_mel_bins": 16, "max_source_positions": 12, "max_target_positions": 12}
    masks = {"apply_spec_augment": True, "mask_time_prob": 0.2, "mask_time_length": 2}
    tokens = {**_TOKENS, "decoder_start_token_id": 1, "begin_suppress_tokens": None}
    return _create("WhisperForConditionalGeneration", **tokens, **_ENCODER_DECODER, **sizes, **masks)


@case(Contrastive, Captions, ADAMW)
def clip():
    vision = {**_LAYERS, "image_size": 32, "patch_size": 8}
    return _create("CLIPModel", text_config=_TOKENS | _LAYERS, vision_config=vision, projection_dim=16)


@case(PerImage, CentredObjects, ADAMW)
def detr():
    stages = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "out_features": ["stage2"]}
    queries = {"num_queries": 6, "num_labels": CLASSES, "auxiliary_loss": True}
    backbone = transformers.ResNetConfig(**stages)
    return _create("DetrForObjectDetection", backbone_config=backbone, **_ENCODER_DECODER, **queries)


@case(PerImage, CentredObjects, ADAMW, size=64)
def rt_detr():
    """It adds noisy labels to its queries. It keeps all 84 anchors, or rounding would choose among near ties."""
    stages = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 16], "depths": [1] * 4, "out_indices": [2, 3, 4]}
    widths = {"encoder_in_channels": [16] * 3, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    queries = {"num_queries": 84, "num_denoising": 6, "num_labels": CLASSES}
    backbone = transformers.RTDetrResNetConfig(**stages)
    return _create("RTDetrForObjectDetection", backbone_config=backbone, **_ENCODER_DECODER, **widths, **queries)


@case(PerImage, Segments, ADAMW)
def segformer():
    sizes = {"hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4, "num_attention_heads": [1, 2, 2, 4]}
    return _create("SegformerForSemanticSegmentation", **sizes, decoder_hidden_size=16, num_labels=CLASSES)


@case(PerImage, Pixels, ADAMW)
def vit_mae():
    decoder = {f"decoder_{key}": value for key, value in _LAYERS.items()}
    return _create("ViTMAEForPreTraining", **_LAYERS, **decoder, image_size=32, patch_size=8)
