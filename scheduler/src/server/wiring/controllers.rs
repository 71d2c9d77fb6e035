//! The controllers.

use std::sync::Arc;

use super::{Added, Core, Services, providers::providers};
use crate::{
    controllers::{
        deployments::{self, DeploymentDeps},
        gc::GarbageCollector,
        instances::{self, InstanceDeps},
        nodes::NodeController,
        parent_runs::{ParentDeps, results::ResultCopier},
        pods::PodController,
        schedules::ScheduleController,
        webhooks::Dispatcher,
    },
    providers::Providers,
    term::Term,
};

pub(crate) struct Controllers {
    pub providers: Arc<Providers>,
    pub parent_deps: Arc<ParentDeps>,
    pub deployment_deps: Arc<DeploymentDeps>,
    pub instance_deps: Arc<InstanceDeps>,
    pub schedule_controller: Arc<ScheduleController>,
    pub dispatcher: Arc<Dispatcher>,
    pub collector: Arc<GarbageCollector>,
    pub pod_controller: Arc<PodController>,
    pub node_controller: Arc<NodeController>,
}

impl Controllers {
    pub fn new(core: &Core, services: &Services) -> anyhow::Result<Self> {
        let parent_deps = Arc::new(parent_deps(core, services));
        let deployment_deps = Arc::new(deployment_deps(core, services));
        let instance_deps = Arc::new(instance_deps(core, services));
        let schedule_controller = Arc::new(ScheduleController {
            store: core.store.clone(),
            planner: core.planner.clone(),
            schedules: services.schedules.clone(),
        });
        let dispatcher = Arc::new(Dispatcher {
            term: core.term.clone(),
            store: core.store.clone(),
            keyring: core.keyring.clone(),
            notifications: core.notifications.clone(),
        });
        let collector = Arc::new(collector(core));
        let pod_controller = Arc::new(pod_controller(core, services));
        let providers = Arc::new(providers(core, pod_controller.clone())?);
        let node_controller = Arc::new(NodeController {
            installation: core.installation.clone(),
            term: core.term.clone(),
            store: core.store.clone(),
            planner: core.planner.clone(),
            agents: core.agents.clone(),
            compute_cache: core.compute_cache.clone(),
            providers: providers.clone(),
        });
        Ok(Self {
            providers,
            parent_deps,
            deployment_deps,
            instance_deps,
            schedule_controller,
            dispatcher,
            collector,
            pod_controller,
            node_controller,
        })
    }

    /// Starts the loops. The controllers of parent runs and of nodes are driven by the planner's
    /// commits.
    pub fn spawn(&self, term: &Term, added: Added) {
        term.spawn(deployments::run(
            self.deployment_deps.clone(),
            added.deployments,
        ));
        term.spawn(instances::run(self.instance_deps.clone(), added.instances));
        term.spawn(self.collector.clone().run());
        term.spawn(self.schedule_controller.clone().run());
        term.spawn(self.dispatcher.clone().run());
        self.node_controller.spawn_reconcilers();
    }
}

pub(crate) fn parent_deps(core: &Core, services: &Services) -> ParentDeps {
    let result_copier = ResultCopier {
        store: core.store.clone(),
        manifests: services.manifests.clone(),
        run_reader: services.run_reader.clone(),
    };
    ParentDeps {
        config: core.config.clone(),
        term: core.term.clone(),
        store: core.store.clone(),
        blobs: core.blobs.clone(),
        logs: core.logs.clone(),
        planner: core.planner.clone(),
        notifications: core.notifications.clone(),
        parents: core.parents.clone(),
        users: core.users.clone(),
        manifests: services.manifests.clone(),
        secrets: services.secrets.clone(),
        computes: services.computes.clone(),
        resolver: services.resolver.clone(),
        publications: services.publications.clone(),
        permissions: services.permissions.clone(),
        submissions: services.submissions.clone(),
        provenance: services.provenance.clone(),
        mini_batches: services.mini_batches.clone(),
        result_copier: Arc::new(result_copier),
    }
}

pub(crate) fn deployment_deps(core: &Core, services: &Services) -> DeploymentDeps {
    DeploymentDeps {
        term: core.term.clone(),
        store: core.store.clone(),
        planner: core.planner.clone(),
        tunnel_pool: core.tunnel_pool.clone(),
        notifications: core.notifications.clone(),
        run_views: services.run_views.clone(),
        submissions: services.submissions.clone(),
        endpoints: services.endpoints.clone(),
    }
}

pub(crate) fn instance_deps(core: &Core, services: &Services) -> InstanceDeps {
    InstanceDeps {
        term: core.term.clone(),
        store: core.store.clone(),
        planner: core.planner.clone(),
        tunnel_pool: core.tunnel_pool.clone(),
        notifications: core.notifications.clone(),
        run_views: services.run_views.clone(),
        instances: services.instances.clone(),
        app_keys: services.app_keys.clone(),
        instance_runs: services.instance_runs.clone(),
    }
}

pub(crate) fn collector(core: &Core) -> GarbageCollector {
    GarbageCollector {
        config: core.config.clone(),
        host: core.host.clone(),
        metrics: core.metrics.clone(),
        reserve: core.reserve.clone(),
        store: core.store.clone(),
        blobs: core.blobs.clone(),
        gc_trigger: core.gc_trigger.clone(),
        lock: Default::default(),
    }
}

pub(crate) fn pod_controller(core: &Core, services: &Services) -> PodController {
    PodController {
        config: core.config.clone(),
        installation: core.installation.clone(),
        term: core.term.clone(),
        store: core.store.clone(),
        planner: core.planner.clone(),
        compute_cache: core.compute_cache.clone(),
        notifications: core.notifications.clone(),
        users: core.users.clone(),
        clusters: core.clusters.clone(),
        pod_images: services.pod_images.clone(),
        pod_nodes: services.pod_nodes.clone(),
    }
}
