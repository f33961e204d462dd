use std::ffi::c_void;
use std::ptr::{self, NonNull};

use memra_core::{Device, HostMemory};
use memra_tensor::dlpack::{Abi, Tensor};
use memra_tensor::{AllocationId, DType, Description, Domain, Error, Provider, ProviderKind, Root};

use crate::assert_refused;
use crate::host::Pool;

/// `DLManagedTensorVersioned` as a C producer lays it out, followed by what it points to.
#[repr(C)]
struct Producer {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Producer)>,
    flags: u64,
    data: *mut i32,
    device: [i32; 2],
    ndim: i32,
    dtype: [u8; 4],
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
    dims: [i64; 4],
    elements: [i32; 6],
    deletions: u32,
}

unsafe extern "C" fn count_deletion(producer: *mut Producer) {
    // SAFETY: the producer outlives the import.
    unsafe { (*producer).deletions += 1 };
}

/// Imports two rows of three, as `change` leaves them, and counts the deleter's runs afterwards.
fn deletions(change: impl FnOnce(&mut Producer), check: impl FnOnce(Result<Tensor, Error>)) -> u32 {
    let mut producer = Producer {
        version: [1, 3],
        context: ptr::null_mut(),
        deleter: Some(count_deletion),
        flags: 0,
        data: ptr::null_mut(),
        device: [1, 0],
        ndim: 2,
        dtype: [0, 32, 1, 0],
        shape: ptr::null_mut(),
        strides: ptr::null_mut(),
        byte_offset: 0,
        dims: [2, 3, 3, 1],
        elements: [0, 1, 2, 3, 4, 5],
        deletions: 0,
    };
    producer.data = producer.elements.as_mut_ptr();
    producer.shape = producer.dims.as_mut_ptr();
    producer.strides = producer.shape.wrapping_add(2);
    change(&mut producer);
    let managed = NonNull::from(&mut producer).cast();
    // SAFETY: the struct is valid, or wrong only in ways that import refuses.
    check(unsafe { Tensor::import(&Device::cpu(), managed, Abi::Versioned) });
    producer.deletions
}

fn first_row(tensor: &Tensor) -> &[i32] {
    tensor.view().select(0, 0).unwrap().as_slice().unwrap()
}

#[test]
fn the_deleter_runs_once_when_the_last_handle_goes() {
    let no_strides = |producer: &mut Producer| producer.strides = ptr::null_mut();
    let used = |tensor: Result<Tensor, Error>| {
        let root = tensor.unwrap().into_root().unwrap();
        assert_eq!(root.slice::<i32>(root.extent()).unwrap(), [0, 1, 2, 3, 4, 5]);
        drop((root.keep_alive(), root));
    };
    assert_eq!(deletions(no_strides, used), 1);
    assert_eq!(
        deletions(|_| {}, |tensor| std::mem::forget(tensor.unwrap().view().keep_alive())),
        0
    );
    assert_eq!(deletions(|producer| producer.deleter = None, drop), 0);
}

#[test]
fn an_offset_and_negative_strides_are_followed() {
    let last_row_first =
        |producer: &mut Producer| (producer.byte_offset, producer.dims[2]) = (12, -3);
    deletions(last_row_first, |tensor| assert_eq!(first_row(&tensor.unwrap()), [3, 4, 5]));
}

#[test]
fn the_gaps_between_a_peers_elements_are_out_of_reach() {
    let two_columns = |producer: &mut Producer| producer.dims[1] = 2;
    deletions(two_columns, |tensor| {
        assert_refused!(tensor.unwrap().into_root(), Error::NotContiguous)
    });
}

#[test]
fn a_root_of_our_own_comes_back_whatever_its_view() {
    let root = Root::from_vec(vec![1, 2, 3, 4]);
    let column = Tensor::new(root, |root| root.view(DType::I32, &[2, 2])?.select(1, 0)).unwrap();
    let refused = column.export(&Device::separate_cpu(), Abi::Versioned).unwrap_err();
    assert_eq!(refused.owner.into_root().unwrap().into_vec::<i32>().unwrap(), [1, 2, 3, 4]);
}

#[test]
fn a_read_only_tensor_stays_so_in_and_out() {
    let read_only = |tensor: Result<Tensor, Error>| {
        let mut tensor = tensor.unwrap();
        assert_refused!(tensor.view_mut(), Error::ReadOnly);
        let refused = tensor.export(&Device::cpu(), Abi::Legacy).unwrap_err();
        assert!(matches!(refused.error, Error::ReadOnly));
        let managed = refused.owner.export(&Device::cpu(), Abi::Versioned).unwrap();
        // SAFETY: it was just exported.
        let mut again = unsafe { Tensor::import(&Device::cpu(), managed, Abi::Versioned).unwrap() };
        assert_refused!(again.view_mut(), Error::ReadOnly);
        assert_eq!(first_row(&again), [0, 1, 2]);
    };
    assert_eq!(deletions(|producer| producer.flags = 1, read_only), 1);
}

#[test]
fn a_refused_tensor_stays_its_producers() {
    type Change = fn(&mut Producer);
    let cases: [(Change, &str); 12] = [
        (|p| p.version = [2, 0], "version is 2.0"),
        (|p| p.dtype = [0, 16, 1, 0], "no dtype"),
        (|p| p.dtype = [0, 32, 4, 0], "no dtype"),
        (|p| p.device = [2, 0], "not on Device(cpu)"),
        (|p| p.ndim = -1, "-1 dimensions"),
        (|p| p.ndim = 1 << 30, "more than the limit"),
        (|p| p.shape = ptr::null_mut(), "no shape"),
        (|p| p.dims[0] = -2, "size of -2"),
        (|p| p.dims[2] = i64::MAX, "overflows"),
        (|p| p.byte_offset = u64::MAX, "overflows"),
        (|p| p.byte_offset = 2, "not aligned"),
        (|p| p.data = ptr::null_mut(), "null"),
    ];
    for (change, why) in cases {
        let says_why = |tensor: Result<Tensor, Error>| {
            let message = tensor.unwrap_err().to_string();
            assert!(message.contains(why), "{message}");
        };
        assert_eq!(deletions(change, says_why), 0);
    }
}

#[test]
fn an_export_holds_the_root_until_its_deleter_runs() {
    for abi in [Abi::Versioned, Abi::Legacy] {
        let (mut root, pool) = (Root::from_vec(vec![1i32, 2, 3, 4]), Pool::<i32>::shared());
        root.set_recycler(&pool).unwrap();
        let tensor = Tensor::new(root, |root| root.view(DType::I32, &[2, 2])?.flip(0)).unwrap();
        let tensor = tensor.export(&Device::separate_cpu(), abi).unwrap_err().owner;
        let managed = tensor.export(&Device::cpu(), abi).unwrap();
        // SAFETY: it was just exported.
        let tensor = unsafe { Tensor::import(&Device::cpu(), managed, abi).unwrap() };
        assert_eq!((first_row(&tensor), pool.taken().len()), (&[3, 4][..], 0));
        drop(tensor);
        assert_eq!(pool.taken(), [[1, 2, 3, 4]]);
    }
}

struct Pinned(HostMemory);

// SAFETY: the memory is owned and zeroed, and is reached only through the root.
unsafe impl Provider for Pinned {
    fn describe(&mut self) -> Description {
        Description::bytes(ProviderKind::Pinned, self.0.len())
            .with_domain(Domain::unique())
            .with_allocation(AllocationId::unique())
            .with_address(self.0.device().id(), self.0.address())
            .with_host_access()
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pinned_memory_leaves_and_returns_as_host_memory() {
    let gpu = Device::cuda(0).unwrap();
    for importer in [Device::cpu(), gpu.clone()] {
        let root = Root::import(Pinned(HostMemory::new(&gpu, 8).unwrap())).unwrap();
        let tensor = Tensor::new(root, |root| root.view(DType::I32, &[1, 2])).unwrap();
        let managed = tensor.export(&gpu, Abi::Versioned).unwrap();
        // SAFETY: it was just exported, and nothing else has it.
        let tensor = unsafe { Tensor::import(&importer, managed, Abi::Versioned).unwrap() };
        assert_eq!(tensor.view().provider_kind(), ProviderKind::Pinned);
        assert_eq!(first_row(&tensor), [0, 0]);
    }
}
