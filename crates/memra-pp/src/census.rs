use std::fmt;

use memra_core::Device;

use crate::Error;

/// A set of devices, and which of them the driver says can address which.
///
/// That is a claim: only a boundary's probes and checks show whether a link works.
#[derive(Clone, Debug)]
pub struct Census {
    devices: Vec<Device>,
    names: Vec<String>,
    access: Vec<Vec<bool>>,
}

impl Census {
    /// Asks the driver about `devices`. Each is listed once, in order of first appearance.
    pub fn of<'a>(devices: impl IntoIterator<Item = &'a Device>) -> Result<Self, Error> {
        let mut distinct: Vec<Device> = Vec::new();
        for device in devices {
            if !distinct.contains(device) {
                distinct.push(device.clone());
            }
        }
        let row = |from: &Device| distinct.iter().map(|to| Ok(from.can_access_peer(to)?)).collect();
        let access = distinct.iter().map(row).collect::<Result<_, Error>>()?;
        let names = distinct.iter().map(Device::name).collect::<Result<_, _>>()?;
        Ok(Self { devices: distinct, names, access })
    }

    /// The devices.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// The product name of each.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// Row `i`, column `j` says whether device `i` can address the memory of device `j`.
    pub fn peer_access(&self) -> &[Vec<bool>] {
        &self.access
    }
}

impl fmt::Display for Census {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (device, name)) in self.devices.iter().zip(&self.names).enumerate() {
            writeln!(f, "device {index}: {}, {name}", device.id())?;
        }
        write!(f, "peer access, from row to column:\n   ")?;
        (0..self.devices.len()).try_for_each(|column| write!(f, "{column:>4}"))?;
        for (index, row) in self.access.iter().enumerate() {
            write!(f, "\n{index:>3}")?;
            row.iter().try_for_each(|&can| write!(f, "{:>4}", if can { "yes" } else { "no" }))?;
        }
        Ok(())
    }
}
