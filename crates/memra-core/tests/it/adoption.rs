use cudarc::driver::sys;
use memra_core::{Device, Error, Stream};

fn current_context() -> *mut std::ffi::c_void {
    let mut context = std::ptr::null_mut();
    assert_eq!(unsafe { sys::cuCtxGetCurrent(&mut context) } as u32, 0);
    context.cast()
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_raw_handles_keep_their_identity_and_context() {
    let (ours, other) = (Device::cuda(0).unwrap(), Device::cuda_isolated(0).unwrap());
    let stream = ours.stream().unwrap();
    let adopted = unsafe { Device::from_raw_context(ours.raw_context().unwrap()) }.unwrap();
    assert_eq!(adopted, ours);
    let again = unsafe { Stream::from_raw(&adopted, stream.raw().unwrap()) }.unwrap();
    assert_eq!(again.id(), stream.id());
    let foreign = unsafe { Stream::from_raw(&other, stream.raw().unwrap()) };
    assert!(matches!(foreign, Err(Error::WrongDevice { .. })));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_calls_put_the_callers_context_back() {
    let (ours, callers) = (Device::cuda(0).unwrap(), Device::cuda_isolated(0).unwrap());
    let before = current_context();
    let bound = callers.bind().unwrap();
    ours.stream().unwrap().record().unwrap().synchronize().unwrap();
    drop(ours.alloc(64).unwrap());
    assert_eq!(current_context(), callers.raw_context().unwrap());
    drop(bound);
    assert_eq!(current_context(), before);
}

#[cfg(feature = "cudarc-0-19")]
#[test]
#[ignore = "needs a GPU"]
fn gpu_per_thread_stream_of_cudarc_works_on_its_own_thread_only() {
    let context = cudarc::driver::CudaContext::new(0).unwrap();
    let stream = Stream::from_cudarc(&context.per_thread_stream()).unwrap();
    drop(context);
    assert_eq!(stream.device(), &Device::cuda(0).unwrap());
    stream.record().unwrap().synchronize().unwrap();
    let elsewhere = std::thread::spawn(move || stream.record().map(drop));
    assert_eq!(elsewhere.join().unwrap(), Err(Error::WrongThread));
}

#[test]
fn the_host_has_no_raw_handles() {
    let device = Device::cpu();
    assert_eq!(device.raw_context(), None);
    let adopted = unsafe { Stream::from_raw(&device, std::ptr::null_mut()) };
    assert!(matches!(adopted, Err(Error::Unsupported { .. })));
}
