"""The reader of pytorch_model.bin, against files that torch.save writes."""

import argparse
import collections
import io
import json
import os
import subprocess
import zipfile

import pytest
import torch
from support.build import program

READABLE = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16, "int32": torch.int32}
READABLE["fp8_e4m3"] = torch.float8_e4m3fn
OTHERS = {"I64": torch.int64, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool}
OTHERS |= {"F64": torch.float64, "F8_E5M2": torch.float8_e5m2, "F8_E4M3FNUZ": torch.float8_e4m3fnuz}
SMALL = {"w": torch.arange(6.0).reshape(2, 3)}

both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "stream"])


def saved(value, zipped=True, **options):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=zipped, **options)
    return file.getvalue()


def rezipped(content, change=lambda members: None, compression=zipfile.ZIP_STORED):
    """As Python's zipfile writes the same members, once `change` has edited them."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name.split("/", 1)[1]: archive.read(name) for name in archive.namelist()}
    change(members)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, member in members.items():
            archive.writestr(f"folder/{name}", member)
        archive.comment = b"a comment"
    return file.getvalue()


def replaced(content, old, new):
    assert content.count(old) == 1
    return content.replace(old, new)


class Folder:
    def __init__(self, path):
        self.path = path
        (path / "config.json").write_text('{"model_type": "llama"}')

    def run(self, content=None):
        if content is not None:
            (self.path / "pytorch_model.bin").unlink(missing_ok=True)
            (self.path / "pytorch_model.bin").write_bytes(content)
        command = [program("checkpoint_probe"), "tensors", self.path]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    def assert_reads(self, tensors, content=None):
        done = self.run(content)
        assert done.returncode == 0, done.stderr
        labels = {dtype: label for label, dtype in (READABLE | OTHERS).items()}
        expected = []
        for name, tensor in sorted(tensors.items()):
            label = labels[tensor.dtype]
            if label in READABLE:
                flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
                rest = f"{label}\t{bytes(flat.view(torch.uint8).tolist()).hex()}"
            else:
                rest = f"error\tthe tensor {name} has the type {label}, which is not supported"
            expected.append(f"{name}\t{list(tensor.shape)}\t{rest}")
        assert done.stdout.splitlines() == expected

    def refusal(self, content=None):
        done = self.run(content)
        assert done.returncode == 1 and "pytorch_model" in done.stderr, done
        return done.stderr


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    return Folder(tmp_path)


@both_formats
def test_every_type_and_shape_reads_back_exactly(folder, zipped):
    tensors = {
        f"{label}.é{len(shape)}": (torch.rand(shape) * 100).to(dtype)
        for label, dtype in (READABLE | OTHERS).items()
        for shape in [(), (7,), (3, 5), (2, 3, 1), (1, 0, 1, 2)]
    }
    tensors["long"] = torch.rand(70_000).half()
    folder.assert_reads(tensors, saved(tensors, zipped))


@both_formats
@pytest.mark.parametrize("label", ["float32", "bfloat16", "fp8_e4m3"])
def test_views_of_one_storage_read_back_exactly(folder, zipped, label):
    whole = torch.randn(4, 5, 6).to(READABLE[label])
    tensors = {
        "whole": whole,
        "tied": whole,
        "offset": whole[2:],
        "last": whole[3, 4, 5],
        "transposed": whole[1].T,
        "permuted": whole.permute(2, 0, 1),
        "stepped": whole[1::2, 1:4, ::3],
        "column": whole[3, :, 5],
        "expanded": whole[0, 1].expand(2, 3, 6),
        "overlapping": whole[2, 2].unfold(0, 3, 1),
        "one row": whole[1, 2:3],
        "empty": whole[4:],
    }
    folder.assert_reads(tensors, saved(tensors, zipped))


@both_formats
@pytest.mark.parametrize("keep_vars", [False, True], ids=["tensors", "parameters"])
def test_the_state_dict_of_a_module_reads_back_exactly(folder, zipped, keep_vars):
    module = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 5))
    module[2].weight = module[0].weight
    state = module.state_dict(keep_vars=keep_vars)
    folder.assert_reads(state, saved(state, zipped))


def test_an_archive_with_64_bit_sizes_and_offsets_is_read(folder, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 8)  # in place of a file of 4 GB
    content = rezipped(saved(SMALL))
    assert content[content.rindex(b"PK\1\2") + 42 :].startswith(b"\xff" * 4)
    folder.assert_reads(SMALL, content)


def test_M2_the_index_decides_which_shard_holds_a_tensor(folder):
    tensors = {name: torch.rand(2, 2) for name in "abc"}
    files = {"a": "pytorch_model-1.bin", "b": "pytorch_model-2.bin", "c": "pytorch_model-2.bin"}
    (folder.path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (folder.path / files["a"]).write_bytes(saved({"a": tensors["a"], "b": torch.zeros(2, 2)}))
    assert "pytorch_model-2.bin is missing, though pytorch_model.bin.index.json lists it" in folder.refusal()
    (folder.path / files["b"]).write_bytes(saved({"b": tensors["b"]}))
    assert "pytorch_model-2.bin lacks c" in folder.refusal()
    (folder.path / files["b"]).write_bytes(saved({name: tensors[name] for name in "bc"}, zipped=False))
    folder.assert_reads(tensors)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@both_formats
@pytest.mark.parametrize("place", ["entry", "attribute"])
def test_a_pickle_that_calls_a_function_is_refused_and_nothing_runs(folder, zipped, place):
    mark = folder.path / "it ran"
    state = collections.OrderedDict(SMALL)
    (state if place == "entry" else vars(state))["extra"] = MakesFolder(mark)
    assert 'names the global "posix.mkdir", which is refused' in folder.refusal(saved(state, zipped))
    assert not mark.exists()
    torch.load(folder.path / "pytorch_model.bin", weights_only=False)
    assert mark.exists()


@both_formats
def test_what_is_not_a_dict_of_plain_tensors_is_refused_by_name(folder, zipped):
    for value, message in [
        (torch.nn.Linear(1, 1), '"torch.nn.modules.linear.Linear"'),
        (SMALL | {"args": argparse.Namespace()}, '"argparse.Namespace"'),
        ({"w": torch.eye(2).to_sparse()}, '"torch._utils._rebuild_sparse_tensor"'),
        ({"w": torch.ones(1, dtype=torch.complex64)}, '"torch.ComplexFloatStorage"'),
        ({"w": torch._neg_view(torch.ones(2))}, '"w" is a negated or conjugated view'),
        ({"w": torch.ones(1).expand(10**6, 10**6)}, "is a view too large to copy"),
        ({"model": SMALL}, 'entry "model" is not a tensor'),
        (SMALL | {"loss": 0.5}, "opcode BINFLOAT"),
        ({0: torch.ones(1)}, "a key that is not a string"),
        ([torch.ones(1)], "does not hold a dict of tensors"),
    ]:
        assert message in folder.refusal(saved(value, zipped))
    assert "protocol" in folder.refusal(saved(SMALL, zipped, pickle_protocol=4))


@both_formats
def test_M2_a_file_that_ends_early_is_refused_as_cut_short(folder, zipped):
    content = saved(SMALL, zipped)
    for size in [*range(0, len(content), 23 if zipped else 5), len(content) - 1]:
        assert "cut short" in folder.refusal(content[:size]), size


def test_damage_is_refused_with_its_cause(folder):
    archive, stream = saved(SMALL), saved(SMALL, zipped=False)
    offset_and_shape = b"K\0K\2K\3\x86"
    for content, message in [
        (b"version https://git-lfs.github.com/spec/v1\n", "only a Git LFS pointer"),
        (b"<html>Not found</html>", "not written by torch.save"),
        (rezipped(archive, compression=zipfile.ZIP_DEFLATED), "is compressed"),
        (rezipped(archive, lambda members: members.pop("data.pkl")), "no data.pkl"),
        (rezipped(archive, lambda members: members.pop("data/0")), 'lacks the storage of its tensor "w"'),
        (rezipped(archive, lambda members: members.update({"data/0": bytes(20)})), "has 20 bytes, not 24"),
        (rezipped(archive, lambda members: members.update(byteorder=b"big")), "not little-endian"),
        (archive.replace(b"PK\1\2", b"PK\0\0"), "zip directory is damaged"),
        (archive[:100] + archive[101:], "is damaged"),
        (replaced(archive, offset_and_shape, b"K\1K\2K\3\x86"), "ends outside its storage of 6 elements"),
        (replaced(stream, offset_and_shape, b"J\xff\xff\xff\xffK\2K\3\x86"), "not a count"),
        (replaced(stream, offset_and_shape, b"K\0K\2\x8a\x08" + b"\x7f" * 8 + b"\x86"), "too large to address"),
        (replaced(stream, offset_and_shape, b"K\0K\6\x85"), "lacks a stride for each dimension"),
        (replaced(stream, offset_and_shape, b"h\xf0K\2K\3\x86"), "not in its memo"),
        (stream[:-32] + (5).to_bytes(8, "little") + stream[-24:], "has 5 elements, but its pickle says 6"),
        (stream + b"\0", "1 bytes after its last tensor"),
    ]:
        assert message in folder.refusal(content)
