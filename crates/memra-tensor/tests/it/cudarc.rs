use cudarc::driver::CudaContext;
use memra_core::Stream;
use memra_tensor::{DType, OwnedCudaSlice, ProviderKind, Root, View, ViewMut};

use crate::device::queue_fill;

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_cuda_slice_is_taken_and_given_back() {
    let theirs = CudaContext::new(0).unwrap().new_stream().unwrap();
    let ours = Stream::from_cudarc(&theirs).unwrap().device().stream().unwrap();
    let mut root = Root::from_cuda_slice(theirs.clone_htod(&[1i32, 2]).unwrap()).unwrap();
    assert_eq!((root.provider_kind(), root.dtype()), (ProviderKind::Cuda, Some(DType::I32)));
    queue_fill(root.view_mut(DType::I32, &[1]).unwrap(), 0xff, &ours);
    let slice = root.into_provider::<OwnedCudaSlice<i32>>().unwrap().into_inner();
    assert_eq!(theirs.clone_dtoh(&slice).unwrap(), [-1, 2]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_borrowed_cuda_slice_is_drained_before_it_is_returned() {
    let theirs = CudaContext::new(0).unwrap().new_stream().unwrap();
    let ours = Stream::from_cudarc(&theirs).unwrap().device().stream().unwrap();
    let mut slice = theirs.alloc_zeros::<u8>(1 << 30).unwrap();
    let done = ViewMut::with_cuda_slice(&mut slice, |mut view| {
        (1..=7).for_each(|byte| queue_fill(view.reborrow(), byte, &ours));
        std::mem::forget(view.keep_alive());
        ours.record().unwrap()
    });
    assert_eq!(theirs.clone_dtoh(&slice.slice((1 << 30) - 2..)).unwrap(), [7, 7]);
    done.unwrap().synchronize().unwrap();
    let read = View::with_cuda_slice(&slice, |view| view.narrow(0, 5, 2)?.download::<u8>(&ours));
    assert_eq!(read.unwrap().unwrap(), [7, 7]);
}
