"""A checkpoint that has an image encoder beside its text model."""

import numpy as np
import openai
import pytest
import torch
from accuracy_reference import load_pretrained
from models.test_families import CONFIGS, save
from support.build import program
from support.server import Server
from transformers import AutoConfig, AutoModelForCausalLM


def test_gemma3_with_an_image_encoder_serves_text_and_refuses_images(quire):
    folder = save(quire, "gemma3")
    text, expected = load_pretrained(folder), quire.logits(folder, dtype="bfloat16")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("gemma3", text_config=CONFIGS["gemma3"], vision_config=vision)
    whole = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    (folder / "model.safetensors").unlink()
    for original_names in (True, False):
        whole.save_pretrained(folder, save_original_format=original_names)
        np.testing.assert_array_equal(quire.logits(folder, dtype="bfloat16"), expected)

    flags = ["--device", quire.device, "--max-num-seqs", 2, "--num-gpu-blocks-override", 64]
    flags += ["--chat-template", "{{ messages[0].content }}"]
    with Server(program("quire"), "serve", folder, "--served-model-name", "tiny", *flags) as server:

        def ask(part):
            return server.client.chat.completions.create(
                model="tiny", messages=[{"role": "user", "content": [part]}], max_tokens=1
            )

        assert ask({"type": "text", "text": "Hello"}).usage.completion_tokens == 1
        with pytest.raises(openai.BadRequestError, match="image_url"):
            ask({"type": "image_url", "image_url": {"url": "data:image/png;base64,"}})
