//! DLPack against real peers. Python runs inside the test's process, and `python.py` calls the
//! `peer_` functions through `ctypes`.

use std::ffi::{CString, c_char, c_int, c_void};
use std::process::Command;
use std::ptr::{self, NonNull};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use memra_core::Device;
use memra_tensor::dlpack::{Abi, Tensor};
use memra_tensor::{DType, Error, Root};

#[test]
#[ignore = "needs Python, with its shared library and NumPy 2.1 or later"]
fn numpy_arrays_make_the_round_trip_without_a_copy() {
    run_alone("numpy");
}

#[test]
#[ignore = "needs a GPU, and Python with its shared library and PyTorch 2.9 or later"]
fn gpu_torch_tensors_make_the_round_trip_without_a_copy() {
    run_alone("torch");
}

/// Python starts once in a process, so each peer gets a process of its own.
fn run_alone(peer: &str) {
    const CHILD: &str = "MEMRA_TEST_PYTHON";
    if std::env::var_os(CHILD).is_some() {
        return assert_eq!(run_python(peer), 0);
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    let child = child.args(["--ignored", peer]).env(CHILD, "1").output().unwrap();
    let said = String::from_utf8_lossy(&child.stdout) + String::from_utf8_lossy(&child.stderr);
    assert!(said.contains(" 1 passed"), "{said}");
}

fn run_python(peer: &str) -> c_int {
    let ask = "import sys, sysconfig; v = sysconfig.get_config_var; \
               print(sys.executable, v('LIBDIR') + '/' + v('INSTSONAME'), sep='\\n', end='')";
    let answer = Command::new("python3").args(["-c", ask]).output().unwrap();
    let answer = String::from_utf8(answer.stdout).unwrap();
    let (python, library) = answer.split_once('\n').unwrap();
    let functions = [
        peer_import as *const (),
        peer_count as *const (),
        peer_write_first as *const (),
        peer_export as *const (),
    ];
    let functions = functions.map(|function| function.addr().to_string()).join(" ");
    let words = [python, "-c", include_str!("python.py"), peer, &functions];
    let words = words.map(|word| CString::new(word).unwrap());
    let words = words.each_ref().map(|word| word.as_ptr());
    // SAFETY: this is `Py_BytesMain`'s signature, and the library is never unloaded.
    unsafe {
        let library = Library::open(Some(library), RTLD_NOW | RTLD_GLOBAL).unwrap();
        let main: unsafe extern "C" fn(c_int, *const *const c_char) -> c_int =
            *library.get("Py_BytesMain").unwrap();
        std::mem::forget(library);
        main(words.len() as c_int, words.as_ptr())
    }
}

/// Imports a tensor from the CPU, or from GPU `cuda` if that is not negative. Returns null if it is
/// refused, and the caller then still owns it.
///
/// # Safety
///
/// As for [`Tensor::import`].
unsafe extern "C" fn peer_import(
    managed: NonNull<c_void>,
    versioned: bool,
    cuda: i32,
) -> Option<Box<Tensor>> {
    // SAFETY: the caller's promise.
    let tensor = unsafe { Tensor::import(&device(cuda).ok()?, managed, abi(versioned)) };
    tensor.ok().map(Box::new)
}

/// A tensor that Memra allocated: `len` floats that count up from zero.
extern "C" fn peer_count(len: usize, cuda: i32) -> Option<Box<Tensor>> {
    let make = || -> Result<Tensor, Error> {
        let device = device(cuda)?;
        let mut root = Root::alloc(&device, len * 4)?;
        let values: Vec<f32> = (0..len).map(|value| value as f32).collect();
        root.view_mut(DType::F32, &[len])?.upload(&values, &device.stream()?)?;
        Ok(Tensor::new(root, |root| root.view(DType::F32, &[len]))?)
    };
    make().ok().map(Box::new)
}

/// Writes `value` to the first element of a tensor of floats, and says whether that was allowed.
extern "C" fn peer_write_first(tensor: &mut Tensor, value: f32, cuda: i32) -> bool {
    let mut write = || -> Result<(), Error> {
        let mut view = tensor.view_mut()?;
        while !view.shape().is_empty() {
            view = view.select(0, 0)?;
        }
        view.upload(&[value], &device(cuda)?.stream()?)
    };
    write().is_ok()
}

/// Exports a tensor. Returns null, having dropped it, if that is refused.
extern "C" fn peer_export(tensor: Box<Tensor>, versioned: bool, cuda: i32) -> *mut c_void {
    let exported = device(cuda).ok().and_then(|device| tensor.export(&device, abi(versioned)).ok());
    exported.map_or(ptr::null_mut(), NonNull::as_ptr)
}

fn device(cuda: i32) -> memra_core::Result<Device> {
    usize::try_from(cuda).map_or(Ok(Device::cpu()), Device::cuda)
}

fn abi(versioned: bool) -> Abi {
    if versioned { Abi::Versioned } else { Abi::Legacy }
}
