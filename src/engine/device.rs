//! Device memory. No monitor sees it being freed, so an entry dies when another allocation is found
//! at its address.

use std::io;

use super::Engine;
use crate::entry::Descriptor;
use crate::entry::descriptor::Identity;
use crate::error::Cause;
use crate::monitor::Change;
use crate::store::callback::guarded;
use crate::tree::MAX_LEN;
use crate::{Access, DeviceMemory, Error, Mode, Region};

impl Engine {
    /// Whether the allocation at `addr` is still `expected`. If not, its entries are invalidated.
    pub(super) fn allocation_lives(&self, addr: usize, expected: Identity) -> Result<bool, Error> {
        let current = self.allocation_at(addr)?.map(|(_, identity)| identity);
        if current != Some(expected) {
            // One byte is enough: a cached entry has its whole allocation. More could reach a neighbour.
            self.invalidate_all_but(current, Region::new(addr, 1));
        }
        Ok(current == Some(expected))
    }

    /// What to register, if `asked` is device memory: the whole allocation, unless it is a bypass.
    #[inline(never)]
    pub(super) fn device_descriptor(
        &self,
        asked: Region,
        access: Access,
        mode: Mode,
    ) -> Result<Option<Descriptor>, Error> {
        let Some((whole, identity)) = self.allocation_at(asked.addr())? else {
            return Ok(None);
        };
        if !whole.covers(asked) || whole.len() > MAX_LEN {
            return Err(Cause::OutsideAllocation(asked, whole).into());
        }
        self.invalidate_all_but(Some(identity), whole);
        let region = if mode == Mode::Bypass { asked } else { whole };
        Ok(Some(Descriptor { region, access, identity: Some(identity) }))
    }

    fn invalidate_all_but(&self, live: Option<Identity>, region: Region) {
        self.store.invalidate_where(region, Change::Certain, |entry| {
            entry.identity(entry.state.load()) != live
        });
    }

    /// The extent and identity of the device allocation at `addr`, if there is one.
    fn allocation_at(&self, addr: usize) -> Result<Option<(Region, Identity)>, Error> {
        let Some(devices) = &self.policy.devices else {
            return Ok(None);
        };
        query(&**devices, addr).map_err(|error| Cause::DeviceQuery(addr, error).into())
    }
}

fn query(devices: &dyn DeviceMemory, addr: usize) -> io::Result<Option<(Region, Identity)>> {
    let Some(allocation) = guarded(|| devices.allocation_at(addr))?? else {
        return Ok(None);
    };
    let device = allocation
        .device()
        .try_into()
        .map_err(|_| io::Error::other("the device's ordinal is above 65535"))?;
    Ok(Some((allocation.region(), Identity { device, id: allocation.id() })))
}
