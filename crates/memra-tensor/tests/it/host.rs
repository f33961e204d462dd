use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use memra_core::{DeviceId, ErrorKind};
use memra_tensor::*;

use crate::assert_refused;

fn round_trip<T: Element + PartialEq + Debug>(a: T, b: T) {
    let mut vec = Vec::with_capacity(7);
    vec.extend([a, a, a]);
    let address = vec.as_ptr();
    let mut root = Root::from_vec(vec);
    assert_eq!((root.dtype(), root.extent().len()), (Some(T::DTYPE), 3 * size_of::<T>()));
    assert_eq!(root.alignment(), align_of::<T>());

    let middle = root.span(size_of::<T>(), size_of::<T>()).unwrap();
    root.slice_mut::<T>(middle).unwrap()[0] = b;
    assert_eq!(root.slice::<T>(root.extent()).unwrap(), [a, b, a]);
    assert_eq!(root.bytes(root.extent()).unwrap().as_ptr(), address.cast());

    let vec = root.into_vec::<T>().unwrap();
    assert_eq!((vec.as_ptr(), vec.capacity(), &vec[..]), (address, 7, &[a, b, a][..]));
}

#[test]
fn a_vector_of_any_dtype_comes_back_without_a_copy() {
    round_trip(1.5f32, -2.0);
    round_trip(1.5f64, -2.0);
    round_trip(1i32, -2);
    round_trip(1i64, -2);
    round_trip(false, true);
    round_trip(Complex32::new(1.0, 2.0), Complex32::new(3.0, 4.0));
    round_trip(Complex64::new(1.0, 2.0), Complex64::new(3.0, 4.0));
    round_trip(f16::ONE, f16::MAX);
    round_trip(bf16::ONE, bf16::MAX);
    round_trip(F8E4M3(1), F8E4M3(2));
    round_trip(F8E5M2(1), F8E5M2(2));
    round_trip(1u8, 2);
    round_trip(1i8, -2);
    round_trip(1u32, 2);
}

#[test]
fn a_host_root_says_what_it_is() {
    let root = Root::from_vec(vec![0i64; 3]);
    assert_eq!(root.provider_kind(), ProviderKind::Cpu);
    assert_eq!(root.host_access(), HostAccess::ReadWrite);
    assert_eq!(root.device_id(), Some(DeviceId::CPU));
    assert_eq!(root.id().domain(), Domain::of(DeviceId::CPU));
}

#[test]
fn an_identity_is_not_reused_when_the_address_is() {
    let first = Root::from_vec(vec![0u8; 8]);
    let (id, span) = (first.id(), first.extent());
    let second = Root::from_vec(first.into_vec::<u8>().unwrap());
    assert_ne!(second.id(), id);
    assert_refused!(second.bytes(span), Error::ForeignRoot { .. });
}

#[test]
fn a_span_is_useless_on_another_root() {
    let span = Root::from_vec(vec![0u8; 8]).span(0, 4).unwrap();
    let mut other = Root::from_vec(vec![0u8; 8]);
    assert_refused!(other.slice::<u8>(span), Error::ForeignRoot { .. });
    assert_refused!(other.slice_mut::<u8>(span), Error::ForeignRoot { .. });
    assert_refused!(other.bytes_mut(span), Error::ForeignRoot { .. });
    assert_refused!(other.view_strided(span, DType::U8, &[1], &[1]), Error::ForeignRoot { .. });
}

#[test]
fn an_empty_root_has_empty_slices_and_views() {
    let mut root = Root::from_vec(Vec::<Complex64>::new());
    assert!(root.slice_mut::<f64>(root.extent()).unwrap().is_empty());
    assert!(root.view_mut(DType::Complex64, &[3, 0]).unwrap().is_empty());
    assert_refused!(root.view(DType::Complex64, &[]), Error::OutOfBounds { .. });
}

#[test]
fn bytes_written_through_a_mapping_are_the_elements() {
    let mut root = Root::from_vec(vec![0u32; 2]);
    let second = root.span(4, 4).unwrap();
    root.bytes_mut(second).unwrap().copy_from_slice(&7u32.to_ne_bytes());
    assert_eq!(root.into_vec::<u32>().unwrap(), [0, 7]);
}

#[test]
fn complex_and_real_view_each_other_as_interleaved_parts() {
    let mut complex = Root::from_vec(vec![Complex32::new(1.0, 2.0), Complex32::new(3.0, 4.0)]);
    complex.slice_mut::<f32>(complex.extent()).unwrap()[3] = 9.0;
    assert_eq!(complex.slice::<f32>(complex.extent()).unwrap(), [1.0, 2.0, 3.0, 9.0]);
    assert_eq!(complex.into_vec::<Complex32>().unwrap()[1], Complex32::new(3.0, 9.0));

    let mut real = Root::from_vec(vec![1.0f64, 2.0, 3.0, 4.0]);
    real.slice_mut::<Complex64>(real.extent()).unwrap()[1].re = 9.0;
    assert_eq!(real.slice::<Complex64>(real.extent()).unwrap()[0], Complex64::new(1.0, 2.0));
    assert_eq!(real.into_vec::<f64>().unwrap(), [1.0, 2.0, 9.0, 4.0]);
}

#[test]
fn any_other_dtype_mismatch_names_both_types() {
    let root = Root::from_vec(vec![0f32; 4]);
    let message = root.slice::<i32>(root.extent()).unwrap_err().to_string();
    assert_eq!(message, "expected i32 elements, but they are f32");
    assert_refused!(
        root.view(DType::Complex64, &[1]),
        Error::DTypeMismatch { expected: DType::Complex64, actual: DType::F32 }
    );
    assert_refused!(root.into_vec::<Complex32>(), Error::DTypeMismatch { .. });
}

#[test]
fn the_slice_type_must_be_the_dtype_asked_for() {
    let mut root = Root::from_vec(vec![0f32; 4]);
    let mut view = root.view_mut(DType::Complex32, &[2]).unwrap();
    assert_refused!(
        view.as_view().as_slice::<f32>(),
        Error::DTypeMismatch { expected: DType::F32, actual: DType::Complex32 }
    );
    assert_refused!(view.as_mut_slice::<i64>(), Error::DTypeMismatch { .. });
}

#[test]
fn part_of_an_element_is_refused_on_every_path() {
    use Error::PartialElement;
    let mut root = Root::from_vec(vec![0f32; 4]);
    for (offset, len) in [(2, 4), (4, 6), (1, 0)] {
        let span = root.span(offset, len).unwrap();
        assert_refused!(root.slice::<f32>(span), PartialElement { .. });
        assert_refused!(root.slice_mut::<f32>(span), PartialElement { .. });
        assert_refused!(root.bytes(span), PartialElement { .. });
        assert_refused!(root.bytes_mut(span), PartialElement { .. });
        assert_refused!(root.view_strided(span, DType::F32, &[1], &[1]), PartialElement { .. });
        assert_refused!(root.view_strided_mut(span, DType::F32, &[1], &[1]), PartialElement { .. });
    }
    assert_refused!(root.slice::<Complex32>(root.span(0, 12).unwrap()), PartialElement { .. });
}

#[test]
fn bools_cannot_be_written_as_anything_else() {
    let mut root = Root::from_vec(vec![true, false]);
    assert_eq!(root.bytes(root.extent()).unwrap(), [1, 0]);
    assert_refused!(root.bytes_mut(root.extent()), Error::BoolAsBytes);
    assert_refused!(root.view_mut(DType::Bool, &[2]).unwrap().into_bytes(), Error::BoolAsBytes);
    assert_refused!(root.slice_mut::<u8>(root.extent()), Error::DTypeMismatch { .. });
}

#[test]
fn a_byte_that_a_device_wrote_is_never_read_as_a_bool() {
    let mut root = Root::from_vec(vec![true, false]);
    let address = root.view_mut(DType::Bool, &[2]).unwrap().address();
    // SAFETY: the byte is in the root, and nothing borrows it.
    unsafe { *((address + 1) as *mut u8) = 2 };
    assert_refused!(root.slice::<bool>(root.extent()), Error::InvalidBool { index: 1, byte: 2 });
    assert_refused!(root.slice_mut::<bool>(root.extent()), Error::InvalidBool { .. });
    let pool = Pool::<bool>::shared();
    root.set_recycler(&pool).unwrap();
    assert_refused!(root.into_vec::<bool>(), Error::InvalidBool { .. });
    assert!(pool.taken().is_empty());
}

#[test]
fn the_parts_of_a_split_are_written_at_once() {
    let mut root = Root::from_vec(vec![0i32; 6]);
    let (top, rest) = root.view_mut(DType::I32, &[3, 2]).unwrap().split_at(0, 1).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| top.into_slice().unwrap().fill(1i32));
        scope.spawn(|| rest.into_slice().unwrap().fill(2i32));
    });
    assert_eq!(root.into_vec::<i32>().unwrap(), [1, 1, 2, 2, 2, 2]);
}

#[test]
fn a_keep_alive_outlives_the_owner_and_still_describes_it() {
    let pool = Pool::<i32>::shared();
    let mut root = Root::from_vec(vec![1i32, 2]);
    root.set_recycler(&pool).unwrap();
    let (id, extent) = (root.id(), root.extent());
    let handle = root.into_keep_alive();
    assert_eq!((handle.root_id(), handle.extent()), (id, extent));
    assert_eq!(handle.provider_kind(), ProviderKind::Cpu);
    assert!(pool.taken().is_empty());
    drop(handle);
    assert_eq!(pool.taken(), [[1, 2]]);
}

#[test]
fn export_is_refused_until_the_last_keep_alive_is_gone() {
    let root = Root::from_vec(vec![1u8]);
    let handle = root.keep_alive();
    let refused = root.into_vec::<u8>().unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::TryLater);
    drop(handle);
    assert_eq!(refused.owner.into_vec::<u8>().unwrap(), [1]);
}

pub(crate) struct Pool<T>(Mutex<Vec<Vec<T>>>);

impl<T> Pool<T> {
    pub(crate) fn shared() -> Arc<Self> {
        Arc::new(Self(Mutex::default()))
    }

    pub(crate) fn taken(&self) -> Vec<Vec<T>> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

impl<T: Send> Recycler<T> for Pool<T> {
    fn recycle(&self, vec: Vec<T>) {
        self.0.lock().unwrap().push(vec);
    }
}

#[test]
fn a_recycler_receives_the_very_vector() {
    let pool = Pool::<f32>::shared();
    let vec = vec![1.0f32; 4];
    let address = vec.as_ptr();
    let mut root = Root::from_vec(vec);
    root.set_recycler(&pool).unwrap();
    drop(root);
    assert_eq!(pool.taken().iter().map(|vec| vec.as_ptr()).collect::<Vec<_>>(), [address]);
}

#[test]
fn a_recycler_receives_nothing_after_an_export() {
    let pool = Pool::<f32>::shared();
    let mut root = Root::from_vec(vec![1.0f32]);
    root.set_recycler(&pool).unwrap();
    assert_eq!(root.into_vec::<f32>().unwrap(), [1.0]);
    assert!(pool.taken().is_empty());
}

#[test]
fn a_root_does_not_keep_its_recycler_alive() {
    let pool = Pool::<f32>::shared();
    let mut root = Root::from_vec(vec![1.0f32]);
    root.set_recycler(&pool).unwrap();
    let pool = Arc::into_inner(pool).expect("the root holds it weakly");
    drop(root);
    assert!(pool.taken().is_empty());
}

#[test]
fn a_recycler_of_another_type_is_refused_and_receives_nothing() {
    let pool = Pool::<i32>::shared();
    let mut root = Root::from_vec(vec![1.0f32]);
    assert_refused!(root.set_recycler(&pool), Error::DTypeMismatch { .. });
    drop(root);
    assert!(pool.taken().is_empty());
}
