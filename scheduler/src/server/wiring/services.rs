//! The services that controllers or other services use, each after those that it uses.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::Core;
use crate::services::{
    app_keys::AppKeys,
    assets::Assets,
    attempts::{builds::Builds, records::AttemptRecords, work::WorkOrders},
    audit::AuditLog,
    blob_grants::BlobGrants,
    computes::Computes,
    departures::Departures,
    dependents::Dependents,
    endpoints::{Endpoints, OnlineDeployment, keys::EndpointKeys, revision::Revisions},
    instances::{InstanceHandle, Instances, own_run::InstanceRuns},
    mini_batches::MiniBatches,
    pods::{PodNodes, images::PodImages},
    references::{locate::Locator, manifests::Manifests, resolve::Resolver},
    runs::{
        places::OutputPlaces, provenance::Provenance, publications::Publications,
        reader::RunReader, view::RunViews,
    },
    schedules::Schedules,
    secrets::Secrets,
    submit::{Submissions, permissions::Permissions},
    tokens::Tokens,
    tracking::Tracking,
    workspaces::Workspaces,
};

pub(crate) struct Services {
    pub workspaces: Arc<Workspaces>,
    pub audit_log: Arc<AuditLog>,
    pub manifests: Arc<Manifests>,
    pub blob_grants: Arc<BlobGrants>,
    pub assets: Arc<Assets>,

    pub run_reader: Arc<RunReader>,
    pub run_views: Arc<RunViews>,
    pub places: Arc<OutputPlaces>,
    pub publications: Arc<Publications>,
    pub provenance: Arc<Provenance>,
    pub mini_batches: Arc<MiniBatches>,

    pub locator: Arc<Locator>,
    pub resolver: Arc<Resolver>,
    pub dependents: Arc<Dependents>,
    pub secrets: Arc<Secrets>,

    pub computes: Arc<Computes>,
    pub permissions: Arc<Permissions>,
    pub instances: Arc<Instances>,

    pub submissions: Arc<Submissions>,
    pub schedules: Arc<Schedules>,

    pub endpoints: Arc<Endpoints>,
    pub endpoint_keys: Arc<EndpointKeys>,
    pub revisions: Arc<Revisions>,

    pub tokens: Arc<Tokens>,
    pub departures: Arc<Departures>,

    pub app_keys: Arc<AppKeys>,
    pub instance_runs: Arc<InstanceRuns>,

    pub pod_images: Arc<PodImages>,
    pub pod_nodes: Arc<PodNodes>,

    pub builds: Arc<Builds>,
    pub work: Arc<WorkOrders>,
    pub records: Arc<AttemptRecords>,
    pub tracking: Arc<Tracking>,
}

/// What services hand to controllers.
pub(crate) struct Added {
    pub deployments: mpsc::UnboundedReceiver<OnlineDeployment>,
    pub instances: mpsc::UnboundedReceiver<Arc<InstanceHandle>>,
}

impl Services {
    pub fn new(core: &Core) -> (Self, Added) {
        let (add_deployment, added_deployments) = mpsc::unbounded_channel();
        let (add_instance, added_instances) = mpsc::unbounded_channel();

        // Workspaces, and what they store.
        let workspaces = Arc::new(Workspaces {
            store: core.store.clone(),
            blobs: core.blobs.clone(),
            planner: core.planner.clone(),
            folders: core.folders.clone(),
            users: core.users.clone(),
        });
        let audit_log = Arc::new(AuditLog {
            store: core.store.clone(),
            workspaces: workspaces.clone(),
        });
        let manifests = Arc::new(Manifests {
            blobs: core.blobs.clone(),
        });
        let blob_grants = Arc::new(BlobGrants {
            store: core.store.clone(),
            blobs: core.blobs.clone(),
            agents: core.agents.clone(),
            manifests: manifests.clone(),
        });
        let assets = Arc::new(Assets {
            store: core.store.clone(),
        });

        // Runs and their results.
        let run_reader = Arc::new(RunReader {
            store: core.store.clone(),
            workspaces: workspaces.clone(),
        });
        let run_views = Arc::new(RunViews {
            reserve: core.reserve.clone(),
            store: core.store.clone(),
            logs: core.logs.clone(),
            planner: core.planner.clone(),
            agents: core.agents.clone(),
            parents: core.parents.clone(),
            run_reader: run_reader.clone(),
        });
        let places = Arc::new(OutputPlaces {
            store: core.store.clone(),
            planner: core.planner.clone(),
        });
        let publications = Arc::new(Publications {
            store: core.store.clone(),
            manifests: manifests.clone(),
            run_reader: run_reader.clone(),
            places: places.clone(),
        });
        let provenance = Arc::new(Provenance {
            store: core.store.clone(),
            keyring: core.keyring.clone(),
            parents: core.parents.clone(),
        });
        let mini_batches = Arc::new(MiniBatches {
            store: core.store.clone(),
            planner: core.planner.clone(),
            parents: core.parents.clone(),
        });

        // What a job refers to.
        let locator = Arc::new(Locator {
            store: core.store.clone(),
            keyring: core.keyring.clone(),
            users: core.users.clone(),
            workspaces: workspaces.clone(),
            manifests: manifests.clone(),
            assets: assets.clone(),
            run_reader: run_reader.clone(),
            places: places.clone(),
        });
        let resolver = Arc::new(Resolver {
            store: core.store.clone(),
            workspaces: workspaces.clone(),
            manifests: manifests.clone(),
            assets: assets.clone(),
            places: places.clone(),
            locator: locator.clone(),
        });
        let dependents = Arc::new(Dependents {
            store: core.store.clone(),
            planner: core.planner.clone(),
            assets: assets.clone(),
            resolver: resolver.clone(),
        });
        let secrets = Arc::new(Secrets {
            store: core.store.clone(),
            keyring: core.keyring.clone(),
            users: core.users.clone(),
            settings_lock: core.settings_lock.clone(),
            workspaces: workspaces.clone(),
            dependents: dependents.clone(),
        });

        // Where a job may run.
        let computes = Arc::new(Computes {
            notifications: core.notifications.clone(),
            agents: core.agents.clone(),
            compute_cache: core.compute_cache.clone(),
            config: core.config.clone(),
            host: core.host.clone(),
            installation: core.installation.clone(),
            keyring: core.keyring.clone(),
            planner: core.planner.clone(),
            users: core.users.clone(),
            settings_lock: core.settings_lock.clone(),
        });
        let permissions = Arc::new(Permissions {
            config: core.config.clone(),
            host: core.host.clone(),
            store: core.store.clone(),
            keyring: core.keyring.clone(),
            planner: core.planner.clone(),
            agents: core.agents.clone(),
            compute_cache: core.compute_cache.clone(),
            users: core.users.clone(),
            settings_lock: core.settings_lock.clone(),
            computes: computes.clone(),
        });
        let instances = Arc::new(Instances {
            config: core.config.clone(),
            host: core.host.clone(),
            store: core.store.clone(),
            notifications: core.notifications.clone(),
            users: core.users.clone(),
            computes: computes.clone(),
            added: add_instance,
            all: Default::default(),
            lock: Default::default(),
        });

        // Submitting.
        let submissions = Arc::new(Submissions {
            host: core.host.clone(),
            reserve: core.reserve.clone(),
            store: core.store.clone(),
            keyring: core.keyring.clone(),
            planner: core.planner.clone(),
            compute_cache: core.compute_cache.clone(),
            folders: core.folders.clone(),
            users: core.users.clone(),
            workspaces: workspaces.clone(),
            secrets: secrets.clone(),
            computes: computes.clone(),
            run_reader: run_reader.clone(),
            places: places.clone(),
            resolver: resolver.clone(),
            run_views: run_views.clone(),
            permissions: permissions.clone(),
            instances: instances.clone(),
        });
        let schedules = Arc::new(Schedules {
            store: core.store.clone(),
            workspaces: workspaces.clone(),
            run_views: run_views.clone(),
            submissions: submissions.clone(),
            lock: Default::default(),
            changed: Default::default(),
            is_empty: Default::default(),
        });

        // Endpoints.
        let endpoints = Arc::new(Endpoints {
            store: core.store.clone(),
            notifications: core.notifications.clone(),
            workspaces: workspaces.clone(),
            added: add_deployment,
            all: Default::default(),
            lock: Default::default(),
        });
        let endpoint_keys = Arc::new(EndpointKeys {
            config: core.config.clone(),
            store: core.store.clone(),
            keyring: core.keyring.clone(),
            users: core.users.clone(),
            settings_lock: core.settings_lock.clone(),
            endpoints: endpoints.clone(),
        });
        let revisions = Arc::new(Revisions {
            blobs: core.blobs.clone(),
            manifests: manifests.clone(),
            assets: assets.clone(),
            secrets: secrets.clone(),
            resolver: resolver.clone(),
            submissions: submissions.clone(),
        });

        // Users' access.
        let tokens = Arc::new(Tokens {
            installation: core.installation.clone(),
            store: core.store.clone(),
            users: core.users.clone(),
            tickets: core.tickets.clone(),
            endpoint_keys: endpoint_keys.clone(),
        });
        let departures = Arc::new(Departures {
            store: core.store.clone(),
            planner: core.planner.clone(),
            users: core.users.clone(),
            workspaces: workspaces.clone(),
            instances: instances.clone(),
            endpoints: endpoints.clone(),
            endpoint_keys: endpoint_keys.clone(),
        });

        // Instances' own runs.
        let app_keys = Arc::new(AppKeys {
            store: core.store.clone(),
            secret: Default::default(),
        });
        let instance_runs = Arc::new(InstanceRuns {
            config: core.config.clone(),
            host: core.host.clone(),
            store: core.store.clone(),
            gc_trigger: core.gc_trigger.clone(),
            users: core.users.clone(),
            manifests: manifests.clone(),
            secrets: secrets.clone(),
            tokens: tokens.clone(),
            resolver: resolver.clone(),
            instances: instances.clone(),
            submissions: submissions.clone(),
            app_keys: app_keys.clone(),
        });

        // Pods.
        let pod_images = Arc::new(PodImages {
            config: core.config.clone(),
            store: core.store.clone(),
            notifications: core.notifications.clone(),
            run_views: run_views.clone(),
            submissions: submissions.clone(),
            publishing_lock: Default::default(),
        });
        let pod_nodes = Arc::new(PodNodes {
            installation: core.installation.clone(),
            planner: core.planner.clone(),
            compute_cache: core.compute_cache.clone(),
            clusters: core.clusters.clone(),
        });

        // What attempts need, and what they send.
        let builds = Arc::new(Builds {
            config: core.config.clone(),
            store: core.store.clone(),
            blobs: core.blobs.clone(),
            agents: core.agents.clone(),
            notifications: core.notifications.clone(),
            workspaces: workspaces.clone(),
            blob_grants: blob_grants.clone(),
            computes: computes.clone(),
            resolver: resolver.clone(),
            builders: Default::default(),
        });
        let work = Arc::new(WorkOrders {
            config: core.config.clone(),
            store: core.store.clone(),
            keyring: core.keyring.clone(),
            compute_cache: core.compute_cache.clone(),
            users: core.users.clone(),
            manifests: manifests.clone(),
            secrets: secrets.clone(),
            computes: computes.clone(),
            locator: locator.clone(),
            permissions: permissions.clone(),
            instance_runs: instance_runs.clone(),
            pod_images: pod_images.clone(),
            provenance: provenance.clone(),
        });
        let records = Arc::new(AttemptRecords {
            store: core.store.clone(),
            notifications: core.notifications.clone(),
            parents: core.parents.clone(),
            gc_trigger: core.gc_trigger.clone(),
            manifests: manifests.clone(),
            blob_grants: blob_grants.clone(),
            computes: computes.clone(),
            publications: publications.clone(),
            pod_nodes: pod_nodes.clone(),
            provenance: provenance.clone(),
        });
        let tracking = Arc::new(Tracking {
            reserve: core.reserve.clone(),
            store: core.store.clone(),
            keyring: core.keyring.clone(),
            planner: core.planner.clone(),
            notifications: core.notifications.clone(),
            users: core.users.clone(),
            audit_log: audit_log.clone(),
            manifests: manifests.clone(),
            assets: assets.clone(),
            run_reader: run_reader.clone(),
            locator: locator.clone(),
            records: records.clone(),
            tracking_lock: Default::default(),
            parameters_lock: Default::default(),
        });

        let services = Self {
            workspaces,
            audit_log,
            manifests,
            blob_grants,
            assets,
            run_reader,
            run_views,
            places,
            publications,
            provenance,
            mini_batches,
            locator,
            resolver,
            dependents,
            secrets,
            computes,
            permissions,
            instances,
            submissions,
            schedules,
            endpoints,
            endpoint_keys,
            revisions,
            tokens,
            departures,
            app_keys,
            instance_runs,
            pod_images,
            pod_nodes,
            builds,
            work,
            records,
            tracking,
        };
        let added = Added {
            deployments: added_deployments,
            instances: added_instances,
        };
        (services, added)
    }
}
