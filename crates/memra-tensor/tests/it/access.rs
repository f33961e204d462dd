use std::sync::atomic::Ordering;

use memra_tensor::{Access, AccessRequest, Error, Root};

use crate::assert_refused;
use crate::providers::Opaque;

/// Two rows of three four-byte elements, the last row first.
fn request(root: &Root) -> AccessRequest<'static> {
    AccessRequest::new(root.id(), 24, 4, &[2, 3], &[-3, 1]).at(3)
}

fn requests_seen(root: &Root) -> usize {
    root.provider::<Opaque>().unwrap().requests.load(Ordering::Relaxed)
}

#[test]
fn a_valid_request_reaches_the_provider_once() {
    let root = Opaque::root(24);
    let Access::Handle(handle) = root.access(request(&root)).unwrap() else { panic!() };
    assert_eq!(handle.downcast_ref(), Some(&12usize));
    assert_eq!(requests_seen(&root), 1);
}

#[test]
fn a_bad_request_never_reaches_the_provider() {
    let root = Opaque::root(24);
    let good = request(&root);
    macro_rules! refused {
        ($field:ident: $value:expr, $($pattern:tt)+) => {
            let mut bad = good;
            bad.$field = $value;
            assert_refused!(root.access(bad), $($pattern)+)
        };
    }
    refused!(root: Opaque::root(24).id(), Error::ForeignRoot { .. });
    refused!(element_size: 0, Error::ZeroElementSize);
    refused!(len: 25, Error::OutOfBounds { extent: 24, .. });
    refused!(len: 23, Error::OutOfBounds { end: 24, extent: 23, .. });
    refused!(offset: 2, Error::OutOfBounds { start: -4, .. });
    refused!(offset: 4, Error::OutOfBounds { end: 28, .. });
    refused!(strides: &[1], Error::RankMismatch { .. });
    refused!(offset: usize::MAX, Error::Overflow(_));
    refused!(element_size: usize::MAX, Error::Overflow(_));
    refused!(shape: &[usize::MAX, 2], Error::Overflow(_));
    refused!(strides: &[isize::MIN, 1], Error::Overflow(_));
    refused!(strides: &[1, isize::MAX], Error::Overflow(_));
    assert_eq!(requests_seen(&root), 0);
}

#[test]
fn a_host_root_checks_a_request_and_then_calls_it_unsupported() {
    let root = Root::from_vec(vec![0f32; 6]);
    assert_refused!(root.access(request(&root)), Error::Unsupported { .. });
    let outside = request(&root).at(0);
    assert_refused!(root.access(outside), Error::OutOfBounds { .. });
}
