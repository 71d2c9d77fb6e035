//! A compute's namespace, as the checks of its settings see it.

use runyard_proto::KubernetesSpec;

/// Two computes with equal values have their pods in the same place.
#[derive(PartialEq)]
pub(crate) struct Access(runyard_kubernetes::Access);

impl Access {
    pub fn of(spec: &KubernetesSpec) -> Self {
        Self(runyard_kubernetes::Access::of(spec))
    }

    pub fn fixed_context(&self) -> anyhow::Result<String> {
        Ok(self.0.fixed_context()?)
    }
}
