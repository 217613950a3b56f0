//! Device memory. No monitor sees it being freed, so an entry dies when the device no longer has its
//! allocation at its address.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::sync::atomic::Ordering::Relaxed;

use super::Engine;
use crate::entry::descriptor::Identity;
use crate::entry::{Descriptor, Entry, thread_id};
use crate::error::Cause;
use crate::monitor::Change;
use crate::os::cancel::NoCancel;
use crate::store::callback::guarded;
use crate::tree::MAX_LEN;
use crate::{Access, Error, Mode, Region};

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

    /// What to register, if `asked` is device memory: as a rule, the whole of its allocations.
    #[inline(never)]
    pub(super) fn device_descriptor(
        &self,
        asked: Region,
        access: Access,
        mode: Mode,
    ) -> Result<Option<Descriptor>, Error> {
        let Some((whole, identity)) = self.allocations_under(asked)? else {
            return Ok(None);
        };
        if !whole.covers(asked) || whole.len() > MAX_LEN {
            return Err(Cause::OutsideAllocation(asked, whole).into());
        }
        let [lowest, highest] = &self.store.device_bounds;
        lowest.fetch_min(whole.addr(), Relaxed);
        highest.fetch_max(whole.end(), Relaxed);
        self.store.invalidate_where(whole, Change::Certain, |entry| {
            match entry.identity(entry.state.load()) {
                Some(its) => its != identity && self.is_freed(entry),
                None => true,
            }
        });
        let takes_whole = mode != Mode::Bypass && whole.len() <= self.policy.max_whole_allocation;
        let region = if takes_whole { whole } else { asked };
        Ok(Some(Descriptor { region, access, identity: Some(identity) }))
    }

    /// Invalidates the entries of freed allocations, which the driver keeps for as long as they are
    /// registered. Tells whether any others are left.
    pub(crate) fn invalidate_freed_allocations(&self) -> bool {
        // From inside the query this would never end.
        if self.is_forked() || thread_id::in_callback_of(self.store.budget_id()) {
            return true;
        }
        let _no_cancel = NoCancel::new();
        let [lowest, highest] =
            self.store.device_bounds.each_ref().map(|bound| bound.load(Relaxed));
        let mut any_left = false;
        if lowest < highest {
            self.store.invalidate_where(
                Region::between(lowest, highest),
                Change::Certain,
                |entry| {
                    let (is_freed, state) = (self.is_freed(entry), entry.state.load());
                    any_left |= state.is_device() && !state.is_invalid() && !is_freed;
                    is_freed
                },
            );
        }
        any_left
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
