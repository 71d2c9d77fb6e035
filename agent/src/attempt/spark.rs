//! What Spark's launcher is told of its node and of the others.

use runyard_proto::Assignment;
use runyard_shim_protocol::protocol::{Launch, Process};

use super::{Attempt, rendezvous::Rendezvous};

impl Attempt {
    /// The first node has the master and the driver. The others only serve it.
    pub(super) fn join_spark(
        &self,
        launch: &mut Launch,
        rendezvous: &Rendezvous,
        assignment: &Assignment,
    ) {
        let rank = self.folder.id.rank;
        let secret = &self.work.launch_key;
        let nodes: Vec<_> = rendezvous
            .peers
            .iter()
            .map(|peer| peer[0].to_string())
            .collect();
        let own = &rendezvous.peers[rank as usize];
        let memory = self
            .memory_limit(assignment)
            .unwrap_or(self.node.machine.host_memory);
        let variables = [
            ("RUNYARD_SPARK_NODES", nodes.join(",")),
            ("RUNYARD_SPARK_MASTER_PAGE", own[1].port().to_string()),
            ("RUNYARD_SPARK_WORKER_PAGE", own[2].port().to_string()),
            ("RUNYARD_SPARK_RANK", rank.to_string()),
            ("RUNYARD_SPARK_MEMORY", memory.to_string()),
            ("RUNYARD_SPARK_SECRET", secret.clone()),
        ];
        let variables = variables.map(|(name, value)| (name.into(), value)).into();
        launch.processes = vec![Process {
            rank,
            is_server: rank > 0,
            variables,
        }];
        launch.serves_peers = rank > 0;
        // Scripts print Spark's whole configuration as a matter of course.
        launch.hidden.push(secret.clone());
    }
}
