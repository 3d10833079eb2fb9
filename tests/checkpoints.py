"""Tiny random two-tower checkpoints in transformers' own layout, each with its tokenizer and processor."""

import tokenizers
import torch
import transformers

FAMILIES = ["siglip", "siglip2", "clip"]  # "siglip2" is NaFlex: SigLIP 2's other models are "siglip" ones.
_LAYERS = {"num_attention_heads": 4, "intermediate_size": 56}
_WORDS = "a an and is of the photo this red green blue yellow circle square triangle left right what colour"


def save_towers(family, folder, layers=3):
    tokenizer, shape = _tokenizer(family), _LAYERS | {"num_hidden_layers": layers}
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    text = shape | ids | {"hidden_size": 32, "vocab_size": len(tokenizer), "max_position_embeddings": 24}
    vision, extra = shape | {"hidden_size": 32, "patch_size": 8, "image_size": 32}, {}
    if family == "clip":
        vision, extra = vision | {"hidden_size": 48}, {"projection_dim": 20}
        processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 36}, crop_size=32)
    elif family == "siglip2":
        vision["num_patches"] = 16
        processor = transformers.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=24)
    else:
        processor = transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **extra)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).eval()
    for name, parameter in model.named_parameters():  # Norms and biases too, so that none can be mixed up.
        parameter.data.normal_(mean="norm" in name and "weight" in name, std=0.15)
    model.logit_scale.data.fill_(2.5)
    for part in (model, processor, tokenizer):
        part.save_pretrained(folder)
    return model, processor, tokenizer


def _tokenizer(family):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = ["<pad>", "<unk>", "<bos>", "<eos>"]
    trainer = tokenizers.trainers.BpeTrainer(
        initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    backend.train_from_iterator([_WORDS], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<bos> $A <eos>" if family == "clip" else "$A <eos>",
        special_tokens=[("<bos>", 2), ("<eos>", 3)],
    )
    names = {f"{token.strip('<>')}_token": token for token in special}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)
