//! Adding up charges.

use std::collections::{BTreeMap, HashMap};

use runyard_proto::*;
use runyard_store::{Charge, Charged, Store};

use crate::{auth::users::Principal, cluster::planner_handle::PlannerHandle, error::Error};

const MAX_ROWS: usize = 10_000;

pub(crate) struct UsageReports {
    pub store: Store,
    pub planner: PlannerHandle,
}

impl UsageReports {
    pub async fn report(
        &self,
        principal: &Principal,
        request: &GetUsageRequest,
    ) -> Result<GetUsageResponse, Error> {
        let read = |planner: &runyard_planner::Planner| {
            let placed = planner
                .live_runs()
                .filter(|run| run.request().is_some() && run.live_attempt().is_some());
            (
                planner.node_spans(),
                placed.map(|run| run.id).collect::<Vec<_>>(),
            )
        };
        let (spans, placed) = self.planner.read(read).await?;
        let mut live: Vec<_> = spans.iter().map(Charge::of_node).collect();
        for id in placed {
            let run = self.store.run(id).await?;
            live.extend(
                run.state
                    .attempts
                    .iter()
                    .enumerate()
                    .flat_map(|(index, attempt)| Charge::of_attempt(&run, index, attempt)),
            );
        }
        // A charge that has ended meanwhile is both live and stored, and counts once.
        let live: HashMap<_, _> = live
            .into_iter()
            .map(|charge| (charge.id.clone(), charge))
            .collect();

        let mut tally = Tally {
            request,
            rows: BTreeMap::new(),
        };
        let may_see = |workspace: &str| principal.role_in(workspace) >= Role::Viewer;
        let count_ended = |charge: Charge| {
            if !live.contains_key(&charge.id) {
                tally.count(charge, may_see);
            }
        };
        self.store.charges_since(request.since, count_ended).await?;
        for charge in live.into_values() {
            tally.count(charge, may_see);
        }
        Ok(GetUsageResponse {
            rows: tally.finish(),
        })
    }
}

struct Tally<'a> {
    request: &'a GetUsageRequest,
    /// By name and workspace.
    rows: BTreeMap<(String, String), Totals>,
}

#[derive(Default)]
struct Totals {
    used: Usage,
    idle: Usage,
}

fn add(total: &mut Usage, more: Usage, sign: f64) {
    total.node_seconds += sign * more.node_seconds;
    total.gpu_seconds += sign * more.gpu_seconds;
    if let Some(cost) = more.cost {
        total.cost = Some(total.cost.unwrap_or(0.0) + sign * cost);
    }
}

impl Tally<'_> {
    /// A node's whole life counts as idle, less what runs and slices held of it. A run that the
    /// caller cannot see counts only towards its compute.
    fn count(&mut self, charge: Charge, may_see: impl Fn(&str) -> bool) {
        let GetUsageRequest { since, until, .. } = *self.request;
        let until = if until == 0 {
            charge.until
        } else {
            until.min(charge.until)
        };
        let seconds = until.saturating_sub(charge.since.max(since)) as f64 / 1000.0;
        if seconds <= 0.0 {
            return;
        }
        let node_seconds = seconds * charge.nodes;
        let cost = charge.price.map(|price| price * node_seconds / 3600.0);
        let held = Usage {
            node_seconds,
            gpu_seconds: seconds * charge.gpus,
            cost,
        };

        let of_compute = |name| (name, String::new());
        let key = match (self.request.by(), charge.charged) {
            (UsageGrouping::Unspecified | UsageGrouping::Compute, Charged::Node { part_of }) => {
                if let Some((host, part)) = part_of {
                    let taken = Usage {
                        node_seconds: seconds * part,
                        cost: None,
                        ..held
                    };
                    let totals = self.rows.entry(of_compute(host)).or_default();
                    add(&mut totals.idle, taken, -1.0);
                }
                let totals = self.rows.entry(of_compute(charge.compute)).or_default();
                add(&mut totals.idle, held, 1.0);
                return;
            }
            (UsageGrouping::Unspecified | UsageGrouping::Compute, _) => of_compute(charge.compute),
            (_, Charged::Node { .. }) => return,
            (_, Charged::Run { workspace, .. }) if !may_see(&workspace) => return,
            (UsageGrouping::User, Charged::Run { user, .. }) => (user, String::new()),
            (
                UsageGrouping::Experiment,
                Charged::Run {
                    experiment,
                    workspace,
                    ..
                },
            ) => (experiment, workspace),
            (UsageGrouping::Run, Charged::Run { run, workspace, .. }) => (run, workspace),
        };
        let Totals { used, idle } = self.rows.entry(key).or_default();
        add(used, held, 1.0);
        add(idle, held, -1.0);
    }

    fn finish(self) -> Vec<UsageRow> {
        let has_idle = matches!(
            self.request.by(),
            UsageGrouping::Unspecified | UsageGrouping::Compute
        );
        // Runs that each need most of a different resource can add up to more than their node.
        let at_least_zero = |usage: Usage| Usage {
            node_seconds: usage.node_seconds.max(0.0),
            gpu_seconds: usage.gpu_seconds.max(0.0),
            cost: usage.cost.map(|cost| cost.max(0.0)),
        };
        let row = |((name, workspace), Totals { used, idle })| UsageRow {
            name,
            workspace,
            used: Some(used),
            idle: has_idle.then(|| at_least_zero(idle)),
        };
        let mut rows: Vec<_> = self.rows.into_iter().map(row).collect();
        let weight = |row: &UsageRow| {
            row.used
                .map(|usage| (usage.cost, usage.gpu_seconds, usage.node_seconds))
        };
        rows.sort_by(|a, b| {
            weight(b)
                .partial_cmp(&weight(a))
                .unwrap_or(std::cmp::Ordering::Equal)
        });
        if rows.len() > MAX_ROWS {
            let mut rest = Usage::default();
            for used in rows.drain(MAX_ROWS - 1..).filter_map(|row| row.used) {
                add(&mut rest, used, 1.0);
            }
            rows.push(UsageRow {
                used: Some(rest),
                ..UsageRow::default()
            });
        }
        rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A machine of 8 GPUs for 4 hours, a slice of 2 of them for 2 hours, and in that a run on 1
    /// for an hour.
    fn tally(by: UsageGrouping, since_hour: i64) -> Vec<(String, [f64; 3], [f64; 3])> {
        const HOUR: i64 = 3_600_000;
        let charge = |compute: &str, hours, nodes, gpus: u32, price, charged| Charge {
            id: String::new(),
            compute: compute.into(),
            since: 0,
            until: hours * HOUR,
            nodes,
            gpus: gpus.into(),
            price,
            charged,
            why_released: String::new(),
        };
        let run = Charged::Run {
            workspace: "w".into(),
            user: "u".into(),
            experiment: "e".into(),
            run: "r".into(),
        };
        let request = GetUsageRequest {
            by: by.into(),
            since: since_hour * HOUR,
            until: 0,
        };
        let mut tally = Tally {
            request: &request,
            rows: BTreeMap::new(),
        };
        let machine = Charged::Node { part_of: None };
        let slice = Charged::Node {
            part_of: Some(("boxes".into(), 0.25)),
        };
        tally.count(charge("boxes", 4, 1.0, 8, None, machine), |_| true);
        tally.count(charge("gpu", 2, 1.0, 2, Some(3.0), slice), |_| true);
        tally.count(charge("gpu", 1, 0.5, 1, Some(3.0), run), |_| true);

        let hours = |usage: Option<Usage>| {
            usage.map_or([0.0; 3], |usage| {
                [
                    usage.node_seconds / 3600.0,
                    usage.gpu_seconds / 3600.0,
                    usage.cost.unwrap_or(0.0),
                ]
            })
        };
        tally
            .finish()
            .into_iter()
            .map(|row| (row.name, hours(row.used), hours(row.idle)))
            .collect()
    }

    #[test]
    fn every_gpu_hour_is_counted_once_as_used_or_as_idle() {
        let by_compute = [
            ("gpu".into(), [0.5, 1.0, 1.5], [1.5, 3.0, 4.5]),
            ("boxes".into(), [0.0; 3], [3.5, 28.0, 0.0]),
        ];
        assert_eq!(tally(UsageGrouping::Compute, 0), by_compute);
        assert_eq!(
            tally(UsageGrouping::User, 0),
            [("u".into(), [0.5, 1.0, 1.5], [0.0; 3])]
        );
        assert_eq!(
            tally(UsageGrouping::Compute, 3),
            [("boxes".into(), [0.0; 3], [1.0, 8.0, 0.0])]
        );
    }
}
