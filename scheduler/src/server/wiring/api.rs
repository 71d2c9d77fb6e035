//! The interfaces.

use std::sync::Arc;

use super::{Controllers, Core, Services, request_services::RequestServices};
use crate::{
    api::{
        Api,
        grpc::{
            GrpcServices, agents::AgentsApi, assets::AssetsApi, blobs::BlobsApi,
            computes::ComputesApi, endpoints::EndpointsApi, guard::Guard, instances::InstancesApi,
            people::PeopleApi, runs::RunsApi, schedules::SchedulesApi, secrets::SecretsApi,
            server::ServerApi, tunnels::TunnelsApi, views::ViewsApi, webhooks::WebhooksApi,
            workspaces::WorkspacesApi,
        },
        http::{
            app_proxy::AppProxies, health::Health, inference::Gateway, joining::JoinRoutes,
            mlflow::MlflowRoutes, web::WebRoutes,
        },
    },
    budget::Budget,
    server::process::ProcessState,
    services::gauges::Gauges,
};

/// `core` is `None` on a standby.
pub(crate) fn health(process: &ProcessState, core: Option<&Core>) -> Health {
    Health {
        installation: process.installation.clone(),
        metrics: process.metrics.clone(),
        reserve: process.reserve.clone(),
        leading: core.map(|core| {
            let gauges = Gauges {
                planner: core.planner.clone(),
            };
            (core.authenticator.clone(), Arc::new(gauges))
        }),
    }
}

pub(crate) fn api(
    health: Health,
    core: &Core,
    services: &Services,
    controllers: &Controllers,
) -> Api {
    let requests = RequestServices::new(core, services, controllers);
    let buffer_size = core.config.endpoint_buffer_size as usize;

    let guard = Arc::new(Guard {
        installation: core.installation.clone(),
        term: core.term.clone(),
        agents: core.agents.clone(),
        notifications: core.notifications.clone(),
        users: core.users.clone(),
        authenticator: core.authenticator.clone(),
        audit_log: services.audit_log.clone(),
        secrets: services.secrets.clone(),
        blob_grants: services.blob_grants.clone(),
    });
    let gateway = Arc::new(Gateway {
        term: core.term.clone(),
        tunnel_pool: core.tunnel_pool.clone(),
        endpoints: services.endpoints.clone(),
        endpoint_keys: services.endpoint_keys.clone(),
        endpoint_buffers: Budget::new(buffer_size.saturating_mul(4), buffer_size),
    });
    let app_proxies = Arc::new(AppProxies {
        config: core.config.clone(),
        host: core.host.clone(),
        tls: core.tls.clone(),
        term: core.term.clone(),
        tunnel_pool: core.tunnel_pool.clone(),
        users: core.users.clone(),
        instances: services.instances.clone(),
        tunnels: requests.tunnels.clone(),
        app_keys: services.app_keys.clone(),
        page_tickets: Default::default(),
        open: Default::default(),
    });
    let join_routes = Arc::new(JoinRoutes {
        installation: core.installation.clone(),
        authenticator: core.authenticator.clone(),
    });
    let mlflow_routes = Arc::new(MlflowRoutes {
        term: core.term.clone(),
        authenticator: core.authenticator.clone(),
        workspaces: services.workspaces.clone(),
        tracking: services.tracking.clone(),
        files: requests.artifact_files.clone(),
    });
    let web_routes = Arc::new(WebRoutes {
        users: core.users.clone(),
        authenticator: core.authenticator.clone(),
        tickets: core.tickets.clone(),
        tokens: services.tokens.clone(),
    });
    let grpc = grpc_services(
        core,
        services,
        controllers,
        &requests,
        &gateway,
        &app_proxies,
    );
    Api {
        grpc,
        guard,
        web: web_routes,
        health,
        gateway,
        joining: join_routes,
        mlflow: mlflow_routes,
        app_proxies,
    }
}

fn grpc_services(
    core: &Core,
    services: &Services,
    controllers: &Controllers,
    requests: &RequestServices,
    gateway: &Arc<Gateway>,
    app_proxies: &Arc<AppProxies>,
) -> GrpcServices {
    GrpcServices {
        agents: AgentsApi {
            nodes: requests.nodes.clone(),
            sessions: requests.sessions.clone(),
            attempts: requests.attempt_calls.clone(),
            tunnel_pool: core.tunnel_pool.clone(),
        },
        assets: AssetsApi {
            registry: requests.asset_registry.clone(),
        },
        blobs: BlobsApi {
            transfers: requests.blob_transfers.clone(),
        },
        computes: ComputesApi {
            computes: requests.compute_management.clone(),
            nodes: requests.nodes.clone(),
            usage: requests.usage.clone(),
            pod_controller: controllers.pod_controller.clone(),
        },
        endpoints: EndpointsApi {
            endpoints: requests.endpoint_management.clone(),
            gateway: gateway.clone(),
        },
        instances: InstancesApi {
            instances: requests.instance_management.clone(),
            app_proxies: app_proxies.clone(),
        },
        people: PeopleApi {
            users: requests.user_management.clone(),
            tokens: services.tokens.clone(),
            audit_log: services.audit_log.clone(),
        },
        runs: RunsApi {
            lifecycle: requests.run_lifecycle.clone(),
            queries: requests.run_queries.clone(),
            results: requests.run_results.clone(),
        },
        schedules: SchedulesApi {
            schedules: services.schedules.clone(),
        },
        secrets: SecretsApi {
            secrets: services.secrets.clone(),
        },
        server: ServerApi {
            term: core.term.clone(),
            server: requests.server_control.clone(),
            collector: controllers.collector.clone(),
        },
        tunnels: TunnelsApi {
            tunnels: requests.tunnels.clone(),
            app_proxies: app_proxies.clone(),
        },
        views: ViewsApi {
            queries: requests.run_queries.clone(),
            results: requests.run_results.clone(),
            watches: requests.watches.clone(),
        },
        webhooks: WebhooksApi {
            webhooks: requests.webhooks.clone(),
            dispatcher: controllers.dispatcher.clone(),
        },
        workspaces: WorkspacesApi {
            workspaces: services.workspaces.clone(),
            datastores: requests.datastores.clone(),
            collector: controllers.collector.clone(),
        },
    }
}
