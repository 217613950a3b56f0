//! What a replay holds, under the names that its trace has for it.

use std::collections::HashMap;
use std::sync::Arc;

use pincache::Registration;

use super::stand_ins::Counting;

pub type Hold = Registration<'static, Arc<Counting>>;

#[derive(Default)]
pub struct Holds {
    /// Most are released at once, and never get into the table.
    latest: Option<(u64, Hold)>,
    others: HashMap<u64, Vec<Hold>>,
}

impl Holds {
    pub fn put(&mut self, name: u64, hold: Hold) {
        if let Some((name, hold)) = self.latest.replace((name, hold)) {
            self.others.entry(name).or_default().push(hold);
        }
    }

    pub fn take(&mut self, name: u64) -> Option<Hold> {
        if let Some((_, hold)) = self.latest.take_if(|latest| latest.0 == name) {
            return Some(hold);
        }
        let namesakes = self.others.get_mut(&name)?;
        let hold = namesakes.pop();
        if namesakes.is_empty() {
            self.others.remove(&name);
        }
        hold
    }

    pub fn share(&mut self, name: u64) -> Option<Hold> {
        let hold = self.take(name)?;
        let another = hold.try_clone();
        self.put(name, hold);
        another
    }
}
