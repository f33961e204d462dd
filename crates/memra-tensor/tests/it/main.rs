//! The crate's public behaviour.

mod access;
mod allocations;
#[cfg(feature = "cudarc-0-19")]
mod cudarc;
mod device;
#[cfg(feature = "dlpack")]
mod dlpack;
mod host;
mod layouts;
mod providers;
#[cfg(feature = "dlpack")]
mod python;

/// Asserts that a call fails with an error that matches a pattern.
macro_rules! assert_refused {
    ($call:expr, $($pattern:tt)+) => {
        match $call.map(drop).map_err(memra_tensor::Error::from) {
            Err(error) => assert!(matches!(error, $($pattern)+), "the wrong error: {error:?}"),
            Ok(()) => panic!("{} was not refused", stringify!($call)),
        }
    };
}
use assert_refused;

// Which types can cross threads is part of the API.
const _: () = {
    use memra_tensor::*;
    const fn shared<T: Send + Sync>() {}
    shared::<Root>();
    shared::<KeepAlive>();
    shared::<Span>();
    shared::<View<'_>>();
    shared::<ViewMut<'_>>();
    shared::<Access>();
    shared::<Refused<Root>>();
    shared::<Error>();
};
