//! A cache's entry: one registration, as an item of the range [tree](crate::tree).
//!
//! This is the one place for the ownership rules and the lock order. Safety comments cite the rules
//! by number.
//!
//! # What keeps an entry
//!
//! An [`Entry`] always borrows from one of these. The last three also keep its cache's store alive.
//!
//! | Protection | Keeps it from being | Used by |
//! |---|---|---|
//! | a read guard of the tree | recycled | hooks, statistics |
//! | the budget's lock | recycled or condemned by others | misses, eviction |
//! | a *hold*: a [hazard slot](hazard) or a counted [`Reference`] | condemned | hits, and their users |
//! | a remote access that its [`Tracker`] counts | deregistered | software keys |
//! | the [`Condemned`] token | removed from the tree | the thread that deregisters it |
//!
//! A hit starts with none of them, from a [`Candidate`]. It notes the entry's generation, and gets
//! its hold only if that is still the same.
//!
//! # Who may touch what
//!
//! 1. **The state word** changes only by the transitions in [`state`]. Without the budget's lock a
//!    thread may add a hold, invalidate, or drop a hold whose end decides nothing. Every transition
//!    that decides the entry's fate is made under the lock.
//! 2. **The descriptor** (range, padding, access, allocation) is written before the state word publishes a new
//!    generation, and then stays. Anyone may read it.
//! 3. **The handle** is written by the owner of the [`PendingEntry`] token, read by holders after
//!    that, and taken by the owner of the [`Condemned`] token.
//! 4. **The LRU links** belong to the holder of the budget's lock. An entry is linked exactly while it
//!    is `IN_LRU`. If it is neither linked nor condemned, it has a reference or an awaited remote
//!    access, whose end takes the lock. Once it is condemned, its token's owner may queue it by these links.
//! 5. **The GC link** belongs to the one thread that sets `INVALID` on a valid entry without the lock.
//! 6. **The tracker** is attached while the entry is `PENDING`, and dropped when it is recycled.
//! 7. **A hazard slot** is filled only by its record's thread, promoted only under the budget's
//!    lock, and emptied by whichever thread has the hold.
//!
//! # Locks
//!
//! Hits, hooks and the userfaultfd reader take none. No lock is held while user code runs: a
//! registrar, a device query, or the destructor of either. Only a notice handler is an exception.
//! A thread takes a lock only while it holds none but those that this table allows.
//!
//! | Lock | Guards | Taken under it |
//! |---|---|---|
//! | the budget's | its LRU, totals and pending deregistrations, and its caches' tree writers | a tree's arenas, a oneshot's |
//! | the VMA cache's | its tree's writer, across the system calls of one query | a tree's arenas |
//! | the segment list's | its tree's writer | a tree's arenas |
//! | the monitors' session | their start and end, and the verdict of userfaultfd's self-test | the VMA cache's, the segment list's |
//! | a tree's arenas | the memory of items and nodes | |
//! | a oneshot's | the result of one deregistration or background request | |
//! | a cache's workers' | their jobs and threads | a request's |
//! | a background request's | which budget it waits for | |
//! | a budget's reaper slot | the start of that thread | |
//! | the reaper's roster, and a cache's seat in it | which caches it serves | |
//! | a cache's notices' | what has been told. The handler runs under it, and only closing waits for it. | whatever the handler takes |
//! | a trace's writer's | its file, for the life of one thread | |
//! | the process's budget, and its list of traces | finding or making one | |
//! | the list of caches to flush before a fork | that list, across a forking thread's bounded wait for the reapers | |
//!
//! The backends' own locks are never taken under one of these.

pub(crate) mod clock;
pub(crate) mod descriptor;
pub(crate) mod hazard;
mod payload;
pub(crate) mod state;
pub(crate) mod thread_id;
mod tokens;
#[cfg_attr(not(feature = "key-table"), expect(dead_code))]
pub(crate) mod tracker;

pub(crate) use descriptor::Descriptor;
pub(crate) use payload::{Candidate, Entry, EntryPtr, HandleWord, Registered};
pub(crate) use tokens::{Condemned, PendingEntry, Reference};
#[cfg(doc)]
use tracker::Tracker;
