//! How much of `vm.max_map_count` is left. Counting reads every mapping, so it is done seldom. In between
//! each new border of a watch is taken to add two mappings, which is the most that it can.

use crate::monitor::kernel::Room;
use crate::os::mappings;
use crate::sync::Typed;

const FEWEST_BORDERS: usize = 256;
const MOST_BORDERS: usize = 8192;

#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
struct Count {
    room: Room,
    borders_until_next: u16,
    /// In case nobody gets round to the next count in time.
    borders_until_overdrawn: u32,
}

// SAFETY: it is `repr(C)`, and its fields fill it.
unsafe impl bytemuck::NoUninit for Count {}

impl Count {
    fn new(count: usize, limit: usize) -> Self {
        let left_below = |tenths: usize| (limit / 10 * tenths).checked_sub(count);
        let (room, slack) = [(Room::Ample, 5), (Room::Scarce, 7), (Room::None, 8)]
            .into_iter()
            .find_map(|(room, tenths)| Some((room, left_below(tenths)?)))
            .unwrap_or((Room::Overdrawn, MOST_BORDERS));
        Self {
            room,
            // The program may be adding mappings of its own.
            borders_until_next: (slack / 4).clamp(FEWEST_BORDERS, MOST_BORDERS) as u16,
            borders_until_overdrawn: (left_below(9).unwrap_or(0) / 2) as u32,
        }
    }

    fn after_border(self) -> Self {
        Self {
            room: if self.borders_until_overdrawn == 1 { Room::Overdrawn } else { self.room },
            borders_until_next: self.borders_until_next.saturating_sub(1),
            borders_until_overdrawn: self.borders_until_overdrawn.saturating_sub(1),
        }
    }
}

#[derive(Default)]
pub(super) struct Census(Typed<Count>);

impl Census {
    /// `None` while a count is due. Async-signal-safe.
    pub(super) fn note_border(&self) -> Option<Room> {
        let Count { room, borders_until_next, .. } = self.0.update(Count::after_border);
        (borders_until_next > 0 || room == Room::Overdrawn).then_some(room)
    }

    pub(super) fn count_if_due(&self) {
        if self.0.get().borders_until_next == 0 {
            let new = mappings::count().map(|count| Count::new(count, mappings::limit()));
            // Without a free descriptor, the last count must do for a little longer.
            let borders_until_next = FEWEST_BORDERS as u16;
            self.0.update(|last| new.unwrap_or(Count { borders_until_next, ..last }));
        }
    }
}
