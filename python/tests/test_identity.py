import pytest
import torch

from memra_llm import InvalidError, UnavailableError
from memra_llm.identity import fingerprint_files, fingerprint_tensors


def test_tensors_are_told_apart_by_any_bit_name_shape_type_or_setting(device):
    # Large enough to be hashed in more than one piece.
    weight, scale = torch.zeros(17 << 10, 1024, dtype=torch.bfloat16), torch.tensor(2.0)
    changed = weight.clone()
    changed[-1, -1] = 1
    fingerprint = fingerprint_tensors({"w": weight, "s": scale})
    assert fingerprint == fingerprint_tensors({"s": scale.to(device), "w": weight.to(device)})
    others = {
        fingerprint_tensors({"w": changed, "s": scale}),
        fingerprint_tensors({"s": weight, "w": scale}),
        fingerprint_tensors({"w": weight.view(1024, -1), "s": scale}),
        fingerprint_tensors({"w": weight.view(torch.float16), "s": scale}),
        fingerprint_tensors({"w": weight, "s": scale}, {"rope_theta": 1e6}),
    }
    assert len(others - {fingerprint}) == 5


def test_files_are_told_apart_by_their_contents_alone(tmp_path):
    first, second = tmp_path / "a", tmp_path / "b"
    first.write_bytes(b"weights")
    second.write_bytes(b"weights")
    assert fingerprint_files([first]) == fingerprint_files([second])
    first.write_bytes(b"weighty")
    assert fingerprint_files([first]) != fingerprint_files([second])


def test_weights_that_cannot_be_read_have_no_fingerprint(tmp_path):
    with pytest.raises(InvalidError, match="no weights"):
        fingerprint_files([])
    with pytest.raises(UnavailableError, match="missing"):
        fingerprint_files([tmp_path / "missing"])
    with pytest.raises(InvalidError, match="not loaded"):
        fingerprint_tensors({"w": torch.empty(1, device="meta")})
