import json
import os
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.build import program
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

HIDDEN, INNER, LAYERS, VOCAB = 128, 256, 2, 272
SETTINGS = ("VLLM_", "QUIRE_KERNEL_TIER", "QUIRE_BLOCK_SIZE")


@pytest.fixture(scope="session")
def app_model(tmp_path_factory):
    """A random Llama with one token a byte. Its tokenizer adds a BOS, which scoring must leave out."""
    folder = tmp_path_factory.mktemp("model")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 256,
        "bos_token_id": 256,
        "eos_token_id": 257,
    }
    (folder / "config.json").write_text(json.dumps(config))

    shapes = {"model.embed_tokens": (VOCAB, HIDDEN), "lm_head": (VOCAB, HIDDEN), "model.norm": (HIDDEN,)}
    for layer in range(LAYERS):
        block = {
            "input_layernorm": (HIDDEN,),
            "post_attention_layernorm": (HIDDEN,),
            "self_attn.q_proj": (HIDDEN, HIDDEN),
            "self_attn.k_proj": (HIDDEN // 2, HIDDEN),
            "self_attn.v_proj": (HIDDEN // 2, HIDDEN),
            "self_attn.o_proj": (HIDDEN, HIDDEN),
            "mlp.gate_proj": (INNER, HIDDEN),
            "mlp.up_proj": (INNER, HIDDEN),
            "mlp.down_proj": (HIDDEN, INNER),
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    rng = np.random.default_rng(0)
    weights = {f"{name}.weight": rng.normal(len(shape) == 1, 0.1, shape).astype("f4") for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")

    vocabulary = {character: index for index, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


class Quire:
    """Runs the program offline, and without the caller's settings, key or proxy."""

    def __init__(self):
        self.path = program("quire")
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(SETTINGS)}
        self.environment |= {"HF_HUB_OFFLINE": "1", "OPENAI_API_KEY": "", "NO_PROXY": "*", "no_proxy": "*"}

    def run(self, *words, stdin="", **variables):
        command = [self.path, *map(str, words)]
        environment = self.environment | variables
        return subprocess.run(command, env=environment, input=stdin, capture_output=True, text=True, timeout=60)

    def output(self, *words, **variables):
        result = self.run(*words, **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def refusal(self, *words, status=1, **variables):
        """The one message of a run that fails."""
        result = self.run(*words, **variables)
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
        assert result.stderr.count("quire: error: ") == 1
        return result.stderr.partition("quire: error: ")[2]


@pytest.fixture(scope="session")
def quire():
    return Quire()
