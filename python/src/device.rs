//! Devices and streams, as PyTorch and its peers name them.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock, PoisonError};

use memra_core::{Device, Stream};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::arguments::argument;
use crate::error::{Result, invalid};

/// A device, given as `"cpu"`, `"cuda"`, `"cuda:1"` or a `torch.device`.
pub struct DeviceName(pub Device);

argument!(DeviceName, |object| {
    let (py, name) = (object.py(), object.to_string());
    let ordinal = match name.as_str() {
        "cpu" => return Ok(DeviceName(Device::cpu())),
        "cuda" => match torch_cuda(py)? {
            Some(cuda) => Some(cuda.call_method0("current_device")?.extract()?),
            None => Some(0),
        },
        _ => name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()),
    };
    let refusal = || invalid(format!("the device `{name}` is not cpu, cuda or cuda:N"));
    let ordinal = ordinal.ok_or_else(refusal)?;
    py.detach(|| gpu(ordinal)).map(DeviceName)
});

/// A GPU's primary context. Each is opened once, so that its events are pooled across calls.
fn gpu(ordinal: usize) -> Result<Device> {
    static OPENED: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());
    let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) = opened.get(&ordinal) {
        return Ok(device.clone());
    }
    Ok(opened.entry(ordinal).or_insert(Device::cuda(ordinal)?).clone())
}

/// The caller's stream on `device`.
///
/// It is given as a `CUstream`, as an object with `cuda_stream` or `__cuda_stream__`, or not at
/// all. That means PyTorch's current stream if PyTorch is using CUDA, and otherwise the legacy
/// default stream.
pub fn stream(py: Python<'_>, device: &Device, given: Option<&Bound<'_, PyAny>>) -> Result<Stream> {
    let Some(ordinal) = device.cuda_ordinal() else {
        return match given {
            None => Ok(host_stream()),
            Some(_) => Err(invalid("a stream was given for the CPU, which has none")),
        };
    };
    let handle = match given {
        Some(stream) => handle_of(stream)?,
        None => match torch_cuda(py)? {
            Some(cuda) => {
                handle_of(&cuda.call_method1(intern!(py, "current_stream"), (ordinal,))?)?
            }
            None => 0,
        },
    };
    // SAFETY: the package's documentation asks that a stream outlive what it is given to.
    // PyTorch never destroys its streams.
    Ok(unsafe { Stream::from_raw(device, std::ptr::with_exposed_provenance_mut(handle))? })
}

/// The caller's [`stream`] on each of `devices`. Several are given as a list in that order.
pub fn streams(
    py: Python<'_>,
    devices: &[Device],
    given: Option<&Bound<'_, PyAny>>,
) -> Result<Vec<Stream>> {
    let each: Vec<Option<Bound<'_, PyAny>>> = match given {
        None => vec![None; devices.len()],
        Some(list) if list.is_instance_of::<PyList>() || list.is_instance_of::<PyTuple>() => {
            list.extract()?
        }
        Some(one) => vec![Some(one.clone())],
    };
    if each.len() != devices.len() {
        let (needed, given) = (devices.len(), each.len());
        return Err(invalid(format!("{given} streams were given for {needed} devices")));
    }
    devices.iter().zip(each).map(|(device, one)| stream(py, device, one.as_ref())).collect()
}

/// The module `torch`, if the program has imported it.
pub fn torch(py: Python<'_>) -> PyResult<Option<Bound<'_, PyAny>>> {
    let modules = py.import(intern!(py, "sys"))?.getattr(intern!(py, "modules"))?;
    modules.call_method1(intern!(py, "get"), (intern!(py, "torch"),))?.extract().map_err(Into::into)
}

/// The module `torch.cuda`, if the program is using it.
fn torch_cuda(py: Python<'_>) -> PyResult<Option<Bound<'_, PyAny>>> {
    let Some(torch) = torch(py)? else { return Ok(None) };
    let cuda = torch.getattr(intern!(py, "cuda"))?;
    Ok(cuda.call_method0(intern!(py, "is_initialized"))?.is_truthy()?.then_some(cuda))
}

fn handle_of(stream: &Bound<'_, PyAny>) -> PyResult<usize> {
    if let Some(handle) = stream.getattr_opt(intern!(stream.py(), "cuda_stream"))? {
        return handle.extract();
    }
    match stream.getattr_opt("__cuda_stream__")? {
        Some(describe) => describe.call0()?.get_item(1)?.extract(),
        None => stream.extract(),
    }
}

/// Work on the host runs at once, so one stream serves every caller.
fn host_stream() -> Stream {
    static HOST: OnceLock<Stream> = OnceLock::new();
    HOST.get_or_init(|| Device::cpu().stream().expect("the host has streams")).clone()
}
