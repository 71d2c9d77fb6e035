//! A resource, such as memory, that callers share, with a limit in total and a limit per caller.

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::body::{Body, Bytes, HttpBody};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::time::timeout;

/// How long a caller may stall while it sends a request or reads a response.
pub(crate) const MAX_SILENCE: Duration = Duration::from_secs(30);
const BODY_TIMEOUT: Duration = Duration::from_secs(600);
/// A body of up to this size is not counted, so that a caller's large requests hold up no small one.
pub(crate) const SMALL_BODY_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub(crate) struct Budget {
    total: usize,
    per_caller: usize,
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
    pub fn new(total: usize, per_caller: usize) -> Self {
        Self {
            total,
            per_caller,
            taken: Arc::default(),
        }
    }

    pub fn try_take(&self, caller: &str, amount: usize) -> Option<Permit> {
        let mut permit = self.empty_permit(caller);
        permit.try_grow_to(amount).then_some(permit)
    }

    fn empty_permit(&self, caller: &str) -> Permit {
        Permit {
            budget: self.clone(),
            caller: caller.into(),
            amount: 0,
        }
    }
}

impl Permit {
    fn try_grow_to(&mut self, amount: usize) -> bool {
        let more = amount.saturating_sub(self.amount);
        if more == 0 {
            return true;
        }
        let mut taken = self.budget.taken.lock();
        let own = taken.by_caller.get(&self.caller).copied().unwrap_or(0);
        if taken.total + more > self.budget.total || own + more > self.budget.per_caller {
            return false;
        }
        taken.total += more;
        taken.by_caller.insert(self.caller.clone(), own + more);
        self.amount = amount;
        true
    }
}

pub(crate) enum BodyError {
    TooLarge,
    OverBudget,
    BrokeOff,
}

/// The budget is reserved before the bytes are read. A body that is over budget is read and discarded, since a caller that
/// is still sending would not see the refusal.
pub(crate) async fn read_body(
    mut body: Body,
    limit: usize,
    budget: &Budget,
    caller: &str,
) -> Result<(Bytes, Permit), BodyError> {
    let announced = body.size_hint().lower().try_into().unwrap_or(usize::MAX);
    if announced > limit {
        return Err(BodyError::TooLarge);
    }
    let try_reserve = |permit: &mut Permit, size: usize| {
        permit.try_grow_to(size.saturating_sub(SMALL_BODY_BYTES))
    };
    let mut permit = budget.empty_permit(caller);
    let mut kept = if try_reserve(&mut permit, announced) {
        Some((Vec::with_capacity(announced), permit))
    } else {
        None
    };

    let read = async {
        let mut size = 0;
        while let Some(frame) = timeout(MAX_SILENCE, body.frame())
            .await
            .map_err(|_| BodyError::BrokeOff)?
        {
            let data = frame
                .map_err(|_| BodyError::BrokeOff)?
                .into_data()
                .unwrap_or_default();
            size += data.len();
            if size > limit {
                return Err(BodyError::TooLarge);
            }
            if let Some((bytes, permit)) = &mut kept {
                if try_reserve(permit, size) {
                    bytes.extend_from_slice(&data);
                } else {
                    kept = None;
                }
            }
        }
        Ok(())
    };
    timeout(BODY_TIMEOUT, read)
        .await
        .map_err(|_| BodyError::BrokeOff)??;

    let (bytes, permit) = kept.ok_or(BodyError::OverBudget)?;
    Ok((bytes.into(), permit))
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.amount == 0 {
            return;
        }
        let mut taken = self.budget.taken.lock();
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
        assert!(first.try_grow_to(6));
        assert!(!first.try_grow_to(7));
        assert!(budget.try_take("ana", 1).is_none());
        assert!(budget.try_take("ben", 5).is_none());
        let second = budget.try_take("ben", 4);
        assert!(second.is_some());
        drop(first);
        assert!(budget.try_take("ana", 6).is_some());
    }
}
