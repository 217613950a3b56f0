//! Device memory. No monitor sees it being freed, so an entry dies when the device no longer has its
//! allocation at its address.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;

use super::Engine;
use crate::entry::descriptor::Identity;
use crate::entry::{Descriptor, Entry, thread_id};
use crate::error::Cause;
use crate::monitor::Change;
use crate::os::cancel::NoCancel;
use crate::store::callback::guarded;
use crate::tree::MAX_LEN;
use crate::{Access, Error, Region};

impl Engine {
    /// Whether the allocations under `region` are still `expected`. If not, their entries there are
    /// invalidated.
    pub(super) fn allocation_lives(
        &self,
        region: Region,
        expected: Identity,
    ) -> Result<bool, Error> {
        let lives = self.is_current(region, expected)?;
        if !lives {
            self.store.invalidate_where(region, Change::Certain, |entry| {
                entry.identity(entry.state.load()) == Some(expected)
            });
        }
        Ok(lives)
    }

    /// The whole of the allocations under `asked`, if it is device memory.
    #[inline(never)]
    pub(super) fn device_descriptor(
        &self,
        asked: Region,
        access: Access,
    ) -> Result<Option<Descriptor>, Error> {
        let Some((whole, identity)) = self.allocations_under(asked)? else {
            return Ok(None);
        };
        if !whole.covers(asked) || whole.len() > MAX_LEN {
            return Err(Cause::OutsideAllocation(asked, whole).into());
        }
        self.store.device_bounds.add(whole);
        self.store.invalidate_where(whole, Change::Certain, |entry| {
            match entry.identity(entry.state.load()) {
                Some(its) => its != identity && self.is_freed(entry),
                None => !entry.access().is_witness(),
            }
        });
        Ok(Some(Descriptor { region: whole, access, identity: Some(identity) }))
    }

    /// Invalidates the entries of freed allocations, which the driver keeps for as long as they are
    /// registered. Tells whether any others are left.
    pub(crate) fn invalidate_freed_allocations(&self) -> bool {
        // From inside the query this would never end.
        if self.is_forked() || thread_id::in_callback_of(self.store.budget_id()) {
            return true;
        }
        let _no_cancel = NoCancel::new();
        let (bounds, mut any_left) = (self.store.device_bounds.get(), false);
        if !bounds.is_empty() {
            self.store.invalidate_where(bounds, Change::Certain, |entry| {
                let (is_freed, state) = (self.is_freed(entry), entry.state.load());
                any_left |= state.is_device() && !state.is_invalid() && !is_freed;
                is_freed
            });
        }
        any_left
    }

    /// False also if the device does not tell.
    pub(super) fn is_on_host(&self, region: Region) -> bool {
        matches!(self.allocation_at(region.addr()), Ok(None))
    }

    /// False for host memory, for an entry that is invalid already, and if the device does not tell.
    fn is_freed(&self, entry: Entry<'_>) -> bool {
        let state = entry.state.load();
        let identity = entry.identity(state).filter(|_| !state.is_invalid());
        identity.is_some_and(|its| matches!(self.is_current(entry.region(), its), Ok(false)))
    }

    fn is_current(&self, region: Region, identity: Identity) -> Result<bool, Error> {
        Ok(self.allocations_under(region)?.is_some_and(|(_, current)| current == identity))
    }

    /// The allocation at the start of `region`, together with those that continue it towards its end.
    /// Their identity is a hash of their ids.
    ///
    /// Mappings of a reserved range meet at page borders. Small allocations that merely touch do not.
    fn allocations_under(&self, region: Region) -> Result<Option<(Region, Identity)>, Error> {
        let Some((mut whole, mut identity)) = self.allocation_at(region.addr())? else {
            return Ok(None);
        };
        while whole.end() < region.end()
            && whole.end().is_multiple_of(self.policy.page_size)
            && let Some((next, Identity { device, id })) = self.allocation_at(whole.end())?
            && (next.addr(), device) == (whole.end(), identity.device)
            && !next.is_empty()
        {
            whole = whole.hull(next);
            identity.id = BuildHasherDefault::<DefaultHasher>::new().hash_one((identity.id, id));
        }
        Ok(Some((whole, identity)))
    }

    fn allocation_at(&self, addr: usize) -> Result<Option<(Region, Identity)>, Error> {
        let Some(devices) = &self.policy.devices else {
            return Ok(None);
        };
        let query = || {
            let Some(allocation) =
                guarded(self.store.budget_id(), || devices.allocation_at(addr))??
            else {
                return Ok(None);
            };
            let device = u16::try_from(allocation.device())
                .map_err(|_| io::Error::other("the device's ordinal is above 65535"))?;
            Ok(Some((allocation.region(), Identity { device, id: allocation.id() })))
        };
        query().map_err(|error| Cause::DeviceQuery(addr, error).into())
    }
}
