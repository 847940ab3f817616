"""A tiny random model of each family that the certificate covers beyond the usual ones."""

import json

import safetensors.torch
import torch
import transformers as hf

from tests.support.models import EOS, VOCABULARY, build_qwen3, build_tokenizer

TEXT = {"vocab_size": VOCABULARY, "eos_token_id": EOS, "bos_token_id": 0, "pad_token_id": 0}
TEXT |= {"max_position_embeddings": 1024, "num_hidden_layers": 2, "initializer_range": 0.1}
TEXT |= {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 2}
HEAD = {"head_dim": 64}
VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
EXPERTS |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 8, 8]}

FAMILIES = {
    "gemma3": lambda: hf.Gemma3ForConditionalGeneration(
        hf.Gemma3Config(text_config=TEXT | HEAD | LAYERS, vision_config=VISION)
    ),
    "gemma4": lambda: hf.Gemma4ForCausalLM(
        hf.Gemma4TextConfig(
            **TEXT | HEAD | LAYERS,
            global_head_dim=64,
            hidden_size_per_layer_input=0,
            final_logit_softcapping=30.0,
        )
    ),
    "llama4": lambda: hf.Llama4ForCausalLM(
        hf.Llama4TextConfig(**TEXT | HEAD, intermediate_size_mlp=128, num_local_experts=2)
    ),
    "mistral3": lambda: hf.Mistral3ForConditionalGeneration(
        hf.Mistral3Config(
            text_config=TEXT | HEAD | {"model_type": "mistral", "sliding_window": None},
            vision_config=VISION | {"model_type": "pixtral", "head_dim": 32},
        )
    ),
    "deepseek3": lambda: hf.DeepseekV3ForCausalLM(
        hf.DeepseekV3Config(
            **TEXT | EXPERTS, q_lora_rank=64, topk_method="noaux_tc", scoring_func="sigmoid"
        )
    ),
    "glm4": lambda: hf.Glm4ForCausalLM(hf.Glm4Config(**TEXT | HEAD)),
    "glm4-moe": lambda: hf.Glm4MoeForCausalLM(hf.Glm4MoeConfig(**TEXT | HEAD | EXPERTS)),
    "granite4": lambda: hf.GraniteMoeHybridForCausalLM(
        hf.GraniteMoeHybridConfig(
            **TEXT,
            layer_types=["attention"] * 2,
            num_local_experts=0,
            shared_intermediate_size=128,
            position_embedding_type="rope",
            logits_scaling=0.25,
            mamba_n_heads=4,
        )
    ),
    "qwen3-vl": lambda: hf.Qwen3VLForConditionalGeneration(
        hf.Qwen3VLConfig(
            text_config=TEXT | HEAD | {"rope_parameters": MROPE},
            vision_config={"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
            | {"out_hidden_size": 128, "deepstack_visual_indexes": []},
        )
    ),
}


def build_family_model(family, directory):
    """Randomize the norm weights, so that a wrongly added or omitted `1 +` is detected."""
    torch.manual_seed(0)
    model = FAMILIES[family]()
    for name, weight in model.named_parameters():
        if name.endswith(".norm.weight"):
            weight.data.uniform_(0.2, 0.6)
    model.bfloat16().save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return directory


def build_quantized_model(directory):
    """Quantize the layers to int8 in the compressed-tensors format, but not the head."""
    weights = safetensors.torch.load((build_qwen3(directory) / "model.safetensors").read_bytes())
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        scale = weights[name].float().abs().amax(1, keepdim=True) / 127
        weights[name] = (weights[name] / scale).round().to(torch.int8)
        weights[f"{name}_scale"] = scale
    safetensors.torch.save_file(weights, directory / "model.safetensors")
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {"targets": ["Linear"], "weights": int8 | {"strategy": "channel"}}
    group["input_activations"] = int8 | {"strategy": "token", "dynamic": True}
    method = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    method |= {"ignore": ["lm_head"], "config_groups": {"layers": group}}
    config = json.loads((directory / "config.json").read_text()) | {"quantization_config": method}
    (directory / "config.json").write_text(json.dumps(config))
    return directory
