//! An amount of something, such as memory, that callers share, and of which none of them can take all.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use runyard_proto::lock;

#[derive(Clone)]
pub(crate) struct Budget {
    total: usize,
    each: usize,
    taken: Arc<Mutex<Taken>>,
}

#[derive(Default)]
struct Taken {
    total: usize,
    by_caller: HashMap<String, usize>,
}

/// Gives its amount back when it is dropped.
pub(crate) struct Permit {
    budget: Budget,
    caller: String,
    amount: usize,
}

impl Budget {
    pub fn new(total: usize, each: usize) -> Self {
        Self { total, each, taken: Arc::default() }
    }

    pub fn try_take(&self, caller: &str, amount: usize) -> Option<Permit> {
        let mut permit = Permit { budget: self.clone(), caller: caller.into(), amount: 0 };
        permit.try_grow(amount).then_some(permit)
    }
}

impl Permit {
    pub fn try_grow(&mut self, more: usize) -> bool {
        let mut taken = lock(&self.budget.taken);
        let own = taken.by_caller.get(&self.caller).copied().unwrap_or(0);
        if taken.total + more > self.budget.total || own + more > self.budget.each {
            return false;
        }
        taken.total += more;
        taken.by_caller.insert(self.caller.clone(), own + more);
        self.amount += more;
        true
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut taken = lock(&self.budget.taken);
        taken.total -= self.amount;
        let left = taken.by_caller.remove(&self.caller).unwrap_or(0) - self.amount;
        if left > 0 {
            taken.by_caller.insert(self.caller.clone(), left);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Budget;

    #[test]
    fn one_caller_leaves_room_for_another() {
        let budget = Budget::new(10, 6);
        let mut first = budget.try_take("ana", 4).unwrap();
        assert!(first.try_grow(2) && !first.try_grow(1));
        assert!(budget.try_take("ana", 1).is_none() && budget.try_take("ben", 5).is_none());
        let second = budget.try_take("ben", 4);
        assert!(second.is_some());
        drop(first);
        assert!(budget.try_take("ana", 6).is_some());
    }
}
