"""Reading a weights file long after it was listed."""

import copy
import os
from functools import partial

import psutil
import pytest
import torch
from safetensors.torch import save_file

from plait.errors import Refusal
from plait.models.files import list_tensors, release_files

WRITERS = [
    ("model.safetensors", save_file),
    ("pytorch_model.bin", torch.save),
    ("pytorch_model.bin", partial(torch.save, _use_new_zipfile_serialization=False)),
]
VALUES = torch.arange(6.0).view(3, 2)


@pytest.mark.parametrize(("name", "write"), WRITERS)
def test_a_file_that_was_replaced_still_gives_its_old_values(name, write, tmp_path):
    write({"a": VALUES}, tmp_path / name)
    (stored,) = copy.deepcopy(list_tensors(tmp_path / name))
    release_files()
    (tmp_path / name).unlink()
    write({"a": -VALUES}, tmp_path / name)
    assert torch.equal(stored.read((slice(1, 3),)), VALUES[1:])
    assert torch.equal(list_tensors(tmp_path / name)[0].read(), -VALUES)


def test_a_file_may_be_touched_but_not_overwritten_in_place(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file({"a": VALUES}, file)
    os.utime(file, (0, 0))
    (stored,) = list_tensors(file)
    file.touch()
    assert torch.equal(stored.read(), VALUES)
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    with pytest.raises(Refusal, match="has been overwritten"):
        stored.read()


def test_a_file_is_closed_with_its_last_tensor(tmp_path):
    def is_open():
        return any(opened.path.startswith(str(tmp_path)) for opened in psutil.Process().open_files())

    save_file({"a": VALUES, "b": -VALUES}, tmp_path / "model.safetensors")
    stored = list_tensors(tmp_path / "model.safetensors")[0]
    assert is_open()
    del stored
    assert not is_open()
