"""Round trips between Memra and a real DLPack peer. Run by python.rs."""

import ctypes
import gc
import sys
import weakref
from ctypes import c_bool, c_char_p, c_float, c_int32, c_size_t, c_void_p, py_object

NAMES = {True: b"dltensor_versioned", False: b"dltensor"}
USED = {True: b"used_dltensor_versioned", False: b"used_dltensor"}
CUDA = 0 if sys.argv[1] == "torch" else -1


def function(target, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)(target)


memra, python = map(int, sys.argv[2].split()), ctypes.pythonapi
peer_import = function(next(memra), c_void_p, c_void_p, c_bool, c_int32)
peer_count = function(next(memra), c_void_p, c_size_t, c_int32)
peer_write_first = function(next(memra), c_bool, c_void_p, c_float, c_int32)
peer_export = function(next(memra), c_void_p, c_void_p, c_bool, c_int32)
get_pointer = function(("PyCapsule_GetPointer", python), c_void_p, py_object, c_char_p)
set_name = function(("PyCapsule_SetName", python), c_int32, py_object, c_char_p)
new_capsule = function(("PyCapsule_New", python), py_object, c_void_p, c_char_p, c_void_p)


class Held:
    """A tensor that Memra owns, until a peer takes it."""

    def __init__(self, handle, versioned=True):
        assert handle, "Memra refused the tensor"
        self.handle, self.versioned = handle, versioned

    @classmethod
    def of(cls, array, versioned=True):
        capsule = array.__dlpack__(max_version=(1, 0) if versioned else None)
        held = cls(peer_import(get_pointer(capsule, NAMES[versioned]), versioned, CUDA), versioned)
        set_name(capsule, USED[versioned])
        return held

    def __dlpack__(self, **_):
        managed = peer_export(self.handle, self.versioned, CUDA)
        assert managed, "Memra refused to export"
        return new_capsule(managed, NAMES[self.versioned], None)

    def __dlpack_device__(self):
        return (1, 0) if CUDA < 0 else (2, CUDA)


def check_numpy():
    import numpy as np

    for dtype in "? u1 i1 u4 i4 i8 f2 f4 f8 c8 c16".split():
        whole = np.arange(24).reshape(2, 3, 4).astype(dtype)
        for array in [whole, whole.T, whole[:, ::-1, 1::2], whole[1, 2, 3, ...]]:
            for versioned in [True, False]:
                back = np.from_dlpack(Held.of(array, versioned))
                assert (back.dtype, back.strides) == (array.dtype, array.strides)
                assert back.ctypes.data == array.ctypes.data and np.array_equal(back, array)
    assert np.from_dlpack(Held.of(np.zeros((2, 0)))).shape == (2, 0)

    array = np.zeros((2, 3), "f4")
    references = sys.getrefcount(array)
    held = Held.of(array)
    assert peer_write_first(held.handle, 7, CUDA) and array[0, 0] == 7
    back = np.from_dlpack(held)
    assert back.flags.writeable and sys.getrefcount(array) == references + 1
    del back
    assert sys.getrefcount(array) == references, "the deleter must run exactly once"

    array.flags.writeable = False
    held = Held.of(array)
    assert not peer_write_first(held.handle, 8, CUDA) and array[0, 0] == 7
    assert not np.from_dlpack(held).flags.writeable

    unknown = np.zeros(3, "i2")
    alive, capsule = weakref.ref(unknown), unknown.__dlpack__(max_version=(1, 0))
    del unknown
    assert not peer_import(get_pointer(capsule, NAMES[True]), True, CUDA) and alive() is not None
    del capsule
    assert alive() is None

    assert np.from_dlpack(Held(peer_count(4, CUDA))).tolist() == [0, 1, 2, 3]


def check_torch():
    import torch

    names = "bool uint8 int8 uint32 int32 int64 float8_e4m3fn float8_e5m2 float16 bfloat16"
    for name in (names + " float32 float64 complex64 complex128").split():
        whole = torch.arange(24.0).reshape(2, 3, 4).to(getattr(torch, name)).cuda()
        for tensor in [whole, whole.permute(2, 0, 1), whole[:, 1:, 1::2]]:
            for versioned in [True, False]:
                back = torch.from_dlpack(Held.of(tensor, versioned))
                for fact in [
                    lambda t: (t.dtype, t.device, t.shape, t.stride()),
                    torch.Tensor.data_ptr,
                ]:
                    assert fact(back) == fact(tensor), name

    before = torch.cuda.memory_allocated()
    tensor = torch.zeros(1 << 20, device="cuda")
    torch.cuda.synchronize()
    held = Held.of(tensor)
    assert peer_write_first(held.handle, 7, CUDA) and tensor[0].item() == 7
    del tensor
    back = torch.from_dlpack(held)
    assert torch.cuda.memory_allocated() > before and back[:2].tolist() == [7, 0]
    del back
    gc.collect()
    assert torch.cuda.memory_allocated() == before, "the deleter must have run"

    assert (torch.from_dlpack(Held(peer_count(4, CUDA))) * 2).tolist() == [0, 2, 4, 6]


{"numpy": check_numpy, "torch": check_torch}[sys.argv[1]]()
