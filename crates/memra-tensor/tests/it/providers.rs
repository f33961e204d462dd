use std::any::Any;
use std::sync::atomic::{AtomicUsize, Ordering};

use memra_core::{DeviceId, DeviceMemory};
use memra_tensor::*;

use crate::assert_refused;
use crate::host::Pool;

/// A buffer with no address, as WebGPU's are.
pub(crate) struct Opaque {
    description: Description,
    pub(crate) requests: AtomicUsize,
}

impl Opaque {
    pub(crate) fn new(description: Description) -> Self {
        Self { description, requests: AtomicUsize::new(0) }
    }

    pub(crate) fn root(len: usize) -> Root {
        Root::import(Self::new(identified(Description::bytes(ProviderKind::WebGpu, len)))).unwrap()
    }
}

// SAFETY: these tests give it an address only to see the import refused.
unsafe impl Provider for Opaque {
    fn describe(&mut self) -> Description {
        self.description.clone()
    }

    fn access(&self, request: &CheckedRequest<'_>) -> Result<Access, Error> {
        self.requests.fetch_add(1, Ordering::Relaxed);
        Ok(Access::Handle(Box::new(request.byte_offset())))
    }
}

/// Another crate's host buffer, which offers what `offer` adds.
struct Guest {
    vec: Vec<i32>,
    offer: fn(Description) -> Description,
}

// SAFETY: the vector is reached only through the root.
unsafe impl Provider for Guest {
    fn describe(&mut self) -> Description {
        let description = Description::elements(ProviderKind::Other("guest"), DType::I32, 2);
        let address = self.vec.as_mut_ptr() as u64;
        (self.offer)(identified(description).with_address(DeviceId::CPU, address))
    }

    fn vec_mut(&mut self) -> Option<&mut dyn Any> {
        Some(&mut self.vec)
    }
}

fn guest(offer: fn(Description) -> Description) -> Root {
    Root::import(Guest { vec: vec![5, 6], offer }).unwrap()
}

fn identified(description: Description) -> Description {
    description.with_domain(Domain::unique()).with_allocation(AllocationId::unique())
}

#[test]
fn import_says_what_the_buffer_lacks() {
    let import = |description| Root::import(Opaque::new(description)).map_err(Error::from);
    let bare = || Description::bytes(ProviderKind::WebGpu, 8);
    assert_refused!(
        import(bare().with_allocation(AllocationId::unique())),
        Error::MissingDomain(_)
    );
    assert_refused!(import(bare().with_domain(Domain::unique())), Error::MissingAllocationId(_));
    let huge = Description::elements(ProviderKind::WebGpu, DType::F64, usize::MAX / 4);
    assert_refused!(import(identified(huge)), Error::Overflow("buffer's byte length"));

    let at = |address| identified(bare()).with_address(DeviceId::CPU, address);
    assert_refused!(import(at(0)), Error::NullAddress);
    assert_refused!(import(identified(bare()).with_host_access()), Error::NullAddress);
    assert_refused!(import(at(u64::MAX - 3)), Error::Overflow(_));
    assert_refused!(import(at(24).with_alignment(16)), Error::Misaligned { .. });
    assert_refused!(import(at(24).with_alignment(0)), Error::Misaligned { .. });
}

#[test]
fn a_refused_import_gives_the_buffer_back() {
    let offer = |description: Description| description.with_alignment(3);
    assert_eq!(Root::import(Guest { vec: vec![5, 6], offer }).unwrap_err().owner.vec, [5, 6]);
}

#[test]
fn a_provider_root_has_the_identity_it_was_given() {
    let (domain, allocation) = (Domain::unique(), AllocationId::unique());
    let description = Description::bytes(ProviderKind::WebGpu, 8).with_alignment(256);
    let description = description.with_domain(domain).with_allocation(allocation);
    let root = Root::import(Opaque::new(description)).unwrap();
    assert_eq!((root.id().domain(), root.id().allocation()), (domain, allocation));
    assert_eq!((root.alignment(), root.host_access()), (256, HostAccess::None));
    assert_eq!((root.provider_kind(), root.device_id()), (ProviderKind::WebGpu, None));
    assert_refused!(root.view(DType::U8, &[1]), Error::Unsupported { .. });
}

#[test]
fn the_buffer_is_reachable_as_its_own_type_only() {
    let root = guest(|offer| offer);
    assert_eq!(root.provider::<Guest>().unwrap().vec, [5, 6]);
    assert_refused!(root.provider::<Opaque>(), Error::WrongProvider { .. });
    let root = root.into_provider::<DeviceMemory>().unwrap_err().owner;
    assert_eq!(root.into_provider::<Guest>().unwrap().vec, [5, 6]);
}

#[test]
fn what_the_provider_does_not_offer_is_refused() {
    use Error::Unsupported;
    let mut root = guest(|offer| offer);
    let (id, all) = (root.id(), root.extent());
    assert_refused!(root.slice::<i32>(all), Unsupported { .. });
    assert_refused!(root.slice_mut::<i32>(all), Unsupported { .. });
    assert_refused!(root.bytes(all), Unsupported { .. });
    assert_refused!(root.bytes_mut(all), Unsupported { .. });
    assert_refused!(root.set_recycler(&Pool::<i32>::shared()), Unsupported { .. });

    let refused = root.into_vec::<i32>().unwrap_err();
    assert_eq!(refused.to_string(), "export is not supported by guest memory");
    assert_eq!(refused.owner.id(), id);
    assert_eq!(refused.owner.provider::<Guest>().unwrap().vec, [5, 6]);
}

#[test]
fn what_the_provider_offers_works() {
    let mut root = guest(|offer| offer.with_host_access().with_export());
    root.slice_mut::<i32>(root.extent()).unwrap()[0] = 7;
    assert_eq!(root.into_vec::<i32>().unwrap(), [7, 6]);

    let pool = Pool::<i32>::shared();
    guest(Description::with_export).set_recycler(&pool).unwrap();
    assert_eq!(pool.taken(), [[5, 6]]);
}

#[test]
fn a_read_only_buffer_refuses_every_write() {
    let mut root = guest(|offer| offer.with_host_access().read_only());
    assert_eq!(root.host_access(), HostAccess::Read);
    assert_eq!(root.slice::<i32>(root.extent()).unwrap(), [5, 6]);
    assert_refused!(root.slice_mut::<i32>(root.extent()), Error::ReadOnly);
    assert_refused!(root.bytes_mut(root.extent()), Error::ReadOnly);
    assert_refused!(root.view_mut(DType::I32, &[2]), Error::ReadOnly);
}

#[test]
fn debug_output_names_the_provider() {
    let root = guest(|offer| offer);
    assert!(format!("{root:?}").contains("guest (it::providers::Guest)"), "{root:?}");
    assert!(format!("{:?}", Opaque::root(1).keep_alive()).contains("WebGPU"));
}
