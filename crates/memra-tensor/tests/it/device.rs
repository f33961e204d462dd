use std::sync::Arc;

use memra_core::testing::{Simulator, on_every_backend, on_every_pair};
use memra_core::{Device, Stream};
use memra_tensor::*;

use crate::assert_refused;
use crate::host::Pool;

/// What an asynchronous call does with a borrowed view: queue, record, fence.
pub(crate) fn queue_fill(view: ViewMut<'_>, byte: u8, stream: &Stream) {
    // SAFETY: the view is contiguous, and is fenced before its borrow ends.
    unsafe { stream.fill(view.address(), byte, view.byte_len()).unwrap() };
    view.keep_alive().fence(&stream.record().unwrap());
}

fn bytes(root: &mut Root) -> ViewMut<'_> {
    root.view_mut(DType::U8, &[root.extent().len()]).unwrap()
}

on_every_backend! {
    fn device_memory_holds_what_was_uploaded(rig) {
        let stream = rig.device().stream().unwrap();
        let mut root = Root::alloc(rig.device(), 24).unwrap();
        assert_eq!((root.device_id(), root.alignment()), (Some(rig.device().id()), 256));
        let (mut top, mut rest) = root.view_mut(DType::F32, &[3, 2]).unwrap().split_at(0, 1).unwrap();
        rest.upload(&[3f32, 4., 5., 6.], &stream).unwrap();
        top.upload(&[1f32, 2.], &stream).unwrap();
        assert_refused!(top.upload(&[1f32], &stream), Error::ElementCount { .. });
        assert_refused!(top.upload(&[1i32, 2], &stream), Error::DTypeMismatch { .. });
        let all = root.view(DType::F32, &[6]).unwrap();
        assert_eq!(all.download::<f32>(&stream).unwrap(), [1., 2., 3., 4., 5., 6.]);
        assert_refused!(all.flip(0).unwrap().download::<f32>(&stream), Error::NotContiguous);
    }

    fn a_download_waits_for_every_stream_with_a_fence(rig) {
        let streams: Vec<Stream> = (0..40).map(|_| rig.device().stream().unwrap()).collect();
        let mut root = Root::alloc(rig.device(), 40).unwrap();
        for (index, stream) in streams.iter().enumerate() {
            queue_fill(bytes(&mut root).narrow(0, index, 1).unwrap(), 0, stream);
            queue_fill(bytes(&mut root).narrow(0, index, 1).unwrap(), index as u8 + 1, stream);
        }
        let read = bytes(&mut root).as_view().download::<u8>(&streams[0]).unwrap();
        assert_eq!(read, (1..=40).collect::<Vec<u8>>());
        assert_refused!(
            root.view(DType::Bool, &[40]).unwrap().download::<bool>(&streams[0]),
            Error::InvalidBool { index: 1, .. }
        );
    }

    fn a_queued_copy_is_seen_from_another_stream(rig) {
        let [stream, other] = [(); 2].map(|()| rig.device().stream().unwrap());
        let [mut from, mut to] = [(); 2].map(|()| Root::alloc(rig.device(), 8).unwrap());
        queue_fill(bytes(&mut from), 7, &stream);
        let (from, mut to) = (bytes(&mut from).into_view(), bytes(&mut to));
        assert_refused!(to.copy_from(&from.narrow(0, 0, 4).unwrap(), &stream), Error::ElementCount { .. });
        assert_refused!(to.copy_from(&from.flip(0).unwrap(), &stream), Error::NotContiguous);
        to.copy_from(&from, &stream).unwrap();
        assert_eq!(to.as_view().download::<u8>(&other).unwrap(), [7; 8]);
    }

    fn an_owner_lives_as_long_as_its_root_is_kept_alive(rig) {
        let memory = Arc::new(rig.device().alloc(8).unwrap());
        // SAFETY: the owner holds the allocation, and nothing else uses it.
        let root = unsafe { Root::from_raw_owned(rig.device(), memory.address(), 8, memory.clone()) };
        let kept = root.unwrap().into_keep_alive();
        assert_eq!(Arc::strong_count(&memory), 2);
        drop(kept);
        assert_eq!(Arc::strong_count(&memory), 1);
    }

    fn a_raw_pointer_is_viewed_but_not_freed(rig) {
        let (device, stream) = (rig.device(), rig.device().stream().unwrap());
        let memory = device.alloc(16).unwrap();
        // SAFETY: `memory` outlives each root, and one is used at a time.
        let register = |skip| unsafe { Root::from_raw(device, memory.address() + skip, 8).unwrap() };
        queue_fill(bytes(&mut register(4)), 7, &stream);
        let root = register(4);
        assert_eq!(root.alignment(), 4);
        assert_eq!(root.view(DType::U8, &[8]).unwrap().download::<u8>(&stream).unwrap(), [7; 8]);
        assert_refused!(root.view(DType::F64, &[1]), Error::Misaligned { alignment: 8, .. });
        // SAFETY: a null address is refused.
        assert_refused!(unsafe { Root::from_raw(device, 0, 8) }, Error::NullAddress);
    }
}

on_every_pair! {
    fn device_memory_is_not_for_the_host_or_another_device(rig) {
        let root = Root::alloc(&rig.devices()[1], 8).unwrap();
        assert_eq!(root.host_access(), HostAccess::None);
        assert_refused!(root.bytes(root.extent()), Error::Unsupported { .. });
        let view = root.view(DType::U8, &[8]).unwrap();
        assert_refused!(
            view.download::<u8>(&rig.device().stream().unwrap()),
            Error::Device(memra_core::Error::WrongDevice { .. })
        );
        let request = AccessRequest::new(root.id(), 8, 4, &[1], &[1]).at(1);
        assert!(matches!(root.access(request), Ok(Access::Address(at)) if at == view.address() + 4));
    }
}

fn with_a_fill_queued(device: &Device) -> (Root, Arc<Pool<u8>>) {
    let (mut root, pool) = (Root::from_vec(vec![0u8; 2]), Pool::shared());
    root.set_recycler(&pool).unwrap();
    queue_fill(bytes(&mut root), 9, &device.stream().unwrap());
    (root, pool)
}

#[test]
fn host_access_export_and_drop_all_wait_for_fenced_work() {
    let device = Simulator::new(0).device();
    let (root, _) = with_a_fill_queued(&device);
    assert_eq!(root.bytes(root.extent()).unwrap(), [9, 9]);
    let (root, _) = with_a_fill_queued(&device);
    assert_eq!(root.into_vec::<u8>().unwrap(), [9, 9]);
    let (root, pool) = with_a_fill_queued(&device);
    drop(root);
    assert_eq!(pool.taken(), [[9, 9]]);
}

#[test]
fn an_older_fence_from_another_thread_does_not_hide_a_newer_one() {
    let stream = Simulator::new(0).device().stream().unwrap();
    let mut root = Root::from_vec(vec![0u8; 2]);
    let older = stream.record().unwrap();
    queue_fill(bytes(&mut root), 9, &stream);
    let handle = root.keep_alive();
    std::thread::spawn(move || handle.fence(&older)).join().unwrap();
    assert_eq!(root.into_vec::<u8>().unwrap(), [9, 9]);
}

#[test]
fn an_older_or_unrelated_event_does_not_hide_a_fence() {
    let device = Simulator::new(0).device();
    let (stream, other) = (device.stream().unwrap(), device.stream().unwrap());
    for is_older in [true, false] {
        let mut root = Root::from_vec(vec![0u8; 2]);
        let older = stream.record().unwrap();
        queue_fill(bytes(&mut root), 9, &stream);
        root.keep_alive().fence(&if is_older { older } else { other.record().unwrap() });
        assert_eq!(root.into_vec::<u8>().unwrap(), [9, 9]);
    }
}

#[test]
fn memory_is_leaked_when_its_device_is_lost() {
    let simulator = Simulator::new(0);
    let device = simulator.device();
    let (root, pool) = with_a_fill_queued(&device);
    simulator.lose(&device);
    assert_refused!(root.bytes(root.extent()), Error::Device(_));
    assert_refused!(root.into_vec::<u8>(), Error::Device(_));
    assert!(pool.taken().is_empty());
}
