use std::any::Any;

use memra_core::DeviceId;

use crate::{Description, Element, Provider, ProviderKind, Root};

impl Root {
    /// Takes a vector without copying it. [`into_vec`](Self::into_vec) gives it back.
    pub fn from_vec<T: Element>(vec: Vec<T>) -> Self {
        Self::import(HostVec(vec)).expect("a vector's length and address are valid")
    }
}

impl<T: Element> From<Vec<T>> for Root {
    fn from(vec: Vec<T>) -> Self {
        Self::from_vec(vec)
    }
}

struct HostVec<T>(Vec<T>);

// SAFETY: the vector is private, initialised, and reached only through `&mut self`.
unsafe impl<T: Element> Provider for HostVec<T> {
    fn describe(&mut self) -> Description {
        Description::elements(ProviderKind::Cpu, T::DTYPE, self.0.len())
            .allocated_at(DeviceId::CPU, self.0.as_mut_ptr().expose_provenance() as u64)
            .with_alignment(align_of::<T>())
            .with_host_access()
            .with_export()
    }

    fn vec_mut(&mut self) -> Option<&mut dyn Any> {
        Some(&mut self.0)
    }
}
