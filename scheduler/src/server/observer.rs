//! Tells the layers above the planner's task of its commits.

use std::sync::Arc;

use runyard_planner::{Effect, NodeName, Run};

use crate::{
    auth::authenticator::Authenticator,
    cluster::planner_task::Observer,
    controllers::{nodes::Driver, parent_runs::ParentDeps},
};

pub(super) struct CommitObserver {
    pub authenticator: Arc<Authenticator>,
    pub parent_runs: Arc<ParentDeps>,
    pub driver: Driver,
}

impl Observer for CommitObserver {
    fn node_removed(&mut self, node: &NodeName) {
        self.authenticator.forget_node(node);
    }

    fn run_changed(&mut self, run: &Run) {
        self.parent_runs.track(run);
    }

    fn carry_out(&mut self, effect: Effect) {
        self.driver.carry_out(effect);
    }
}
