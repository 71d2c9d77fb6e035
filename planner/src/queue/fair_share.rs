//! How much each user holds and has lately held, which decides whose run goes first.

use serde::{Deserialize, Serialize};

use crate::{NodeName, Planner, RunId, Timestamp, UserName, queue::quotas::Holding};

/// About what a GPU server has for each of its GPUs.
const CPUS_TO_A_GPU: u64 = 16;

/// It is stored whenever what the user holds changes, so it can be brought to any later time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub user: UserName,
    /// The mean of what the user held until `at`, with the past fading. In thousandths of a GPU.
    recent: f64,
    at: Timestamp,
}

pub(crate) struct AccountEntry {
    pub record: Account,
    pub held: u64,
}

/// A user's current and recent usage, in GPUs.
pub struct UserView {
    pub user: UserName,
    pub held: f64,
    pub recent: f64,
}

impl AccountEntry {
    fn recent(&self, now: Timestamp, half_life_seconds: u64) -> f64 {
        let half_lives =
            (now.0 - self.record.at.0).max(0) as f64 / 1000.0 / half_life_seconds as f64;
        self.held as f64 + (self.record.recent - self.held as f64) * (-half_lives).exp2()
    }
}

impl Holding {
    fn weight(self) -> u64 {
        self.gpu_thousandths
            .max(self.cpu_millis.div_ceil(CPUS_TO_A_GPU))
    }
}

impl Planner {
    /// A lower score goes first. Current usage counts too, so that users alternate within one decision.
    pub(crate) fn score(&self, now: Timestamp, user: &UserName) -> u64 {
        let half_life = self.settings.fair_share_half_life_seconds;
        self.accounts.get(user).map_or(0, |account| {
            account.held + account.recent(now, half_life).ceil() as u64
        })
    }

    pub fn view_users(&self, now: Timestamp) -> impl Iterator<Item = UserView> {
        self.accounts.values().map(move |account| UserView {
            user: account.record.user.clone(),
            held: account.held as f64 / 1000.0,
            recent: account.recent(now, self.settings.fair_share_half_life_seconds) / 1000.0,
        })
    }

    /// To be called before what the run's owner holds changes.
    pub(crate) fn advance_account(&mut self, now: Timestamp, id: RunId) {
        let run = &self.runs[&id];
        if run.request().is_none() {
            return;
        }
        let user = run.terms.owner.clone();
        let half_life = self.settings.fair_share_half_life_seconds;
        let account = self.account_mut(&user);
        account.record.recent = account.recent(now, half_life);
        account.record.at = now;
        self.dirty.accounts.insert(user);
    }

    /// A rank of the run has come to the node.
    pub(crate) fn note_held(&mut self, id: RunId, node: &NodeName) {
        let Some(holding) = self.holding_on(id, node) else {
            return;
        };
        let options = self.runs[&id].terms.clone();
        let user_usage = self.user_usage_mut(id);
        user_usage.held = user_usage.held + holding;
        *user_usage.placed.entry(id).or_default() += 1;
        self.account_mut(&options.owner).held += holding.weight();
        self.spot_ranks += usize::from(options.is_spot);
    }

    pub(crate) fn note_left(&mut self, id: RunId, node: &NodeName) {
        let Some(holding) = self.holding_on(id, node) else {
            return;
        };
        let options = self.runs[&id].terms.clone();
        let user_usage = self.user_usage_mut(id);
        user_usage.held = user_usage.held - holding;
        if let Some(ranks @ 2..) = user_usage.placed.remove(&id) {
            user_usage.placed.insert(id, ranks - 1);
        }
        self.account_mut(&options.owner).held -= holding.weight();
        self.spot_ranks -= usize::from(options.is_spot);
    }

    pub(crate) fn holding_on(&self, id: RunId, node: &NodeName) -> Option<Holding> {
        let run = &self.runs[&id];
        let attempt = run.attempts.last()?;
        let rank = attempt.ranks.iter().find(|rank| rank.node == *node)?;
        let (request, _) = rank.share(run.request());
        let holding = Holding::of(request?, self.nodes[node].record.capacity, 1);
        Some(Holding { runs: 0, ..holding })
    }

    fn account_mut(&mut self, user: &UserName) -> &mut AccountEntry {
        self.accounts
            .entry(user.clone())
            .or_insert_with(|| AccountEntry {
                record: Account {
                    user: user.clone(),
                    recent: 0.0,
                    at: Timestamp(0),
                },
                held: 0,
            })
    }
}
