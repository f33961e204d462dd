//! Tensors in and out through DLPack, with no copy.

use std::ffi::{CStr, c_void};

use memra_core::{DType, Stream};
use memra_tensor::dlpack::{Abi, Tensor};
use memra_tensor::{KeepAlive, Root, View};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};

use crate::device;
use crate::error::Result;
use crate::handle::Handle;

/// DLPack's codes for the two kinds of device.
const CPU: i32 = 1;
const CUDA: i32 = 2;

/// Takes a reference to a tensor on `stream`'s device, which keeps its memory allocated.
///
/// Dropping the result waits for the work that was queued on it, so keep it in a
/// [`Handle`] or drop it without the GIL.
pub fn import(object: &Bound<'_, PyAny>, stream: &Stream) -> Result<Tensor> {
    let capsule = capsule_of(object, stream)?.cast_into::<PyCapsule>().map_err(PyErr::from)?;
    let (abi, used): (_, &CStr) = if capsule.is_valid_checked(Some(Abi::Legacy.capsule_name())) {
        (Abi::Legacy, c"used_dltensor")
    } else {
        (Abi::Versioned, c"used_dltensor_versioned")
    };
    let managed = capsule.pointer_checked(Some(abi.capsule_name()))?;
    // SAFETY: the capsule's name says what it holds, and DLPack's deleters may run on any thread.
    // Ordering its own use of the elements is the caller's part, as with any call on a stream.
    let tensor = unsafe { Tensor::import(stream.device(), managed, abi)? };
    // SAFETY: the capsule is valid and the name is static. Its destructor now leaves the tensor be.
    unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr()) };
    Ok(tensor)
}

fn capsule_of<'py>(object: &Bound<'py, PyAny>, stream: &Stream) -> PyResult<Bound<'py, PyAny>> {
    let py = object.py();
    // PyTorch's `__dlpack__` refuses tensors off the current device and those that need gradients.
    // Its users order their own streams, so nothing is lost by going around it.
    if let Some(torch) = device::torch(py)?
        && object.is_instance(&torch.getattr(intern!(py, "Tensor"))?)?
    {
        return torch.call_method1(intern!(py, "to_dlpack"), (object,));
    }
    let Some(export) = object.getattr_opt("__dlpack__")? else {
        let name = object.get_type().name()?;
        return Err(PyTypeError::new_err(format!("a {name} is not a tensor: it lacks __dlpack__")));
    };
    let options = PyDict::new(py);
    if object.call_method0("__dlpack_device__")?.get_item(0)?.eq(CUDA)? {
        // DLPack calls the legacy default stream 1, and forbids 0.
        options.set_item("stream", stream.raw().map(|raw| raw.addr().max(1)))?;
    }
    let older_options = options.copy()?;
    options.set_item("max_version", (1, 1))?;
    options.set_item("copy", false)?;
    match export.call((), Some(&options)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            export.call((), Some(&older_options))
        }
        exported => exported,
    }
}

/// A vector of `int32` in Memra's memory. `torch.from_dlpack` and its peers view it with no copy,
/// and keep the memory allocated.
#[pyclass(frozen, module = "memra_llm")]
pub struct DeviceTensor {
    memory: Handle<KeepAlive>,
    address: u64,
    len: usize,
    stream: Stream,
}

impl DeviceTensor {
    /// Shares contiguous 32-bit `words` that are written on `stream`.
    pub fn new(words: &View<'_>, stream: &Stream) -> Self {
        let memory = Handle::new("tensor", words.keep_alive());
        Self { memory, address: words.address(), len: words.len(), stream: stream.clone() }
    }
}

#[pymethods]
impl DeviceTensor {
    fn __dlpack_device__(&self) -> (i32, usize) {
        self.stream.device().cuda_ordinal().map_or((CPU, 0), |ordinal| (CUDA, ordinal))
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, usize)>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyCapsule>> {
        if copy == Some(true) || dl_device.is_some_and(|asked| asked != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err("this tensor is shared, and never copied").into());
        }
        let device = self.stream.device();
        // A stream of -1 asks for no ordering.
        if device.is_cuda() && !stream.as_ref().map_or(Ok(false), |stream| stream.eq(-1))? {
            let theirs = device::stream(py, device, stream.as_ref())?;
            if theirs.id() != self.stream.id() {
                theirs.wait(&self.stream.record()?)?;
            }
        }
        let (abi, destructor): (_, ffi::PyCapsule_Destructor) = match max_version {
            Some((1.., _)) => (Abi::Versioned, drop_unused::<true>),
            _ => (Abi::Legacy, drop_unused::<false>),
        };
        let owner = Handle::new("tensor", self.memory.quick(py, |m| m.clone())?);
        // SAFETY: `owner` keeps these words allocated, and this root only hands them on.
        let root = unsafe { Root::from_raw_owned(device, self.address, 4 * self.len, owner)? };
        let tensor = Tensor::new(root, |root| root.view(DType::I32, &[self.len]));
        let tensor = tensor.map_err(|refused| refused.error)?;
        let managed = tensor.export(device, abi).map_err(|refused| refused.error)?;
        let name = abi.capsule_name();
        // SAFETY: the name and the destructor are those for what the pointer holds.
        Ok(unsafe {
            PyCapsule::new_with_pointer_and_destructor(py, managed, name, Some(destructor))?
        })
    }
}

/// Frees the tensor of a capsule that nobody took.
unsafe extern "C" fn drop_unused<const VERSIONED: bool>(capsule: *mut ffi::PyObject) {
    let name = if VERSIONED { Abi::Versioned } else { Abi::Legacy }.capsule_name().as_ptr();
    // SAFETY: Python passes the capsule, and a consumer would have renamed it. So the tensor is
    // still ours, and `dlpack.h` puts its deleter after this many words.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, name) == 1 {
            let managed = ffi::PyCapsule_GetPointer(capsule, name);
            let deleters = managed.cast::<unsafe extern "C" fn(*mut c_void)>();
            deleters.add(if VERSIONED { 2 } else { 7 }).read()(managed);
        }
    }
}
