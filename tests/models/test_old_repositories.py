"""Whole models in the files of older repositories: pytorch_model.bin, vocab.json and merges.txt."""

import json
import os

import numpy as np
import pytest
import torch
from accuracy_reference import load_pretrained
from checkpoint.mock_hub import REPO, Hub
from support.build import program
from support.server import Server
from support.tiny_models import random_model, tiny_model
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer

OPT = {"architectures": ["OPTForCausalLM"], "model_type": "opt", "torch_dtype": "float16", "vocab_size": 272}
OPT |= {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "ffn_dim": 96}
OPT |= {"max_position_embeddings": 64, "bos_token_id": 2, "eos_token_id": 2, "pad_token_id": 1}


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen2")


def save_pickles(folder, tensors, zipped=True, shards=1):
    files = {}
    for shard in range(shards):
        file = f"pytorch_model-{shard + 1:05}-of-{shards:05}.bin" if shards > 1 else "pytorch_model.bin"
        part = {name: tensors[name] for name in list(tensors)[shard::shards]}
        torch.save(part, folder / file, _use_new_zipfile_serialization=zipped)
        files |= dict.fromkeys(part, file)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


@pytest.mark.parametrize(("zipped", "shards"), [(True, 1), (False, 3)], ids=["zip", "stream in shards"])
def test_pickled_weights_give_the_logits_of_safetensors(quire, model, zipped, shards):
    folder = quire.save(model)
    expected = quire.logits(folder, dtype="bfloat16")
    (folder / "model.safetensors").unlink()
    by_column = {name: tensor.T.contiguous().T for name, tensor in model.tensors.items() if "up_proj" in name}
    save_pickles(folder, model.tensors | by_column, zipped, shards)
    np.testing.assert_array_equal(quire.logits(folder, dtype="bfloat16"), expected)


def test_the_load_format_chooses_between_the_two(quire, model):
    folder = quire.save(model)
    expected = quire.logits(folder, dtype="bfloat16")
    save_pickles(folder, model.tensors | {"lm_head.weight": -model.tensors["lm_head.weight"]})
    np.testing.assert_array_equal(quire.logits(folder, dtype="bfloat16"), expected)
    np.testing.assert_array_equal(quire.logits(folder, "--load-format", "pt", dtype="bfloat16"), -expected)
    (folder / "model.safetensors").unlink()
    assert "rules out its pytorch_model.bin" in quire.refusal(folder, "--load-format", "safetensors", dtype="bfloat16")


def save_opt(folder):
    folder.mkdir()
    tensors = {name: tensor.half() for name, tensor in random_model(OPT).tensors.items()}
    tensors["lm_head.weight"] = tensors["model.decoder.embed_tokens.weight"]
    save_pickles(folder, tensors | {"model.decoder.version": torch.tensor([3.0])})
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he")]
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    roles = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    for name, content in {
        "config": OPT,
        "vocab": {token: number for number, token in enumerate(tokens)},
        "tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True},
        "special_tokens_map": roles,
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in merges))
    return folder


@pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
def test_a_repository_laid_out_as_opt_is_fetched_and_served_as_transformers_runs_it(tmp_path):
    folder, prompt = save_opt(tmp_path / "opt"), "Over the hill"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(prompt).input_ids
    assert ids[0] == 2
    theirs = load_pretrained(folder).cpu()
    with torch.no_grad():
        whole = theirs.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=6)
        scores = theirs(whole[:, :-1]).logits[0].log_softmax(-1).gather(1, whole[0, 1:, None])[:, 0]

    with Hub({path.name: path.read_bytes() for path in folder.iterdir()}) as hub:
        environment = os.environ | {"HF_ENDPOINT": hub.front.url, "HF_HUB_CACHE": str(tmp_path / "cache")}
        flags = ["--device", "cpu", "--dtype", "float32", "--max-num-seqs", 2]
        with Server(program("quire"), "serve", REPO, *flags, env=environment) as server:
            reply = server.client.completions.create(
                model=REPO, prompt=prompt, max_tokens=6, temperature=0, echo=True, logprobs=0
            )
    assert reply.usage.prompt_tokens == len(ids)
    assert reply.choices[0].text == tokenizer.decode(whole[0], skip_special_tokens=True)
    np.testing.assert_allclose(reply.choices[0].logprobs.token_logprobs[1:], scores, atol=2e-4)
