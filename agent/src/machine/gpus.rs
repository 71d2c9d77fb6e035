//! NVIDIA GPUs, through NVML, which is loaded at run time if it is there.

use nvml_wrapper::{Nvml, error::NvmlError};
use runyard_proto::{Gpu, GpuUsage};

#[derive(Default)]
pub(super) struct Gpus {
    nvml: Option<Nvml>,
    pub found: Vec<Gpu>,
    pub warnings: Vec<String>,
}

impl Gpus {
    pub fn discover() -> Self {
        let mut gpus = Self::default();
        match Nvml::init().and_then(|nvml| Ok((nvml.device_count()?, nvml))) {
            // No library means an ordinary machine with no GPU.
            Err(NvmlError::LibloadingError(_)) => {}
            Err(error) => gpus
                .warnings
                .push(format!("NVML is installed but failed ({error}), so no GPU is offered; check `nvidia-smi`")),
            Ok((count, nvml)) => {
                for index in 0..count {
                    match describe(&nvml, index) {
                        Ok(gpu) => gpus.found.push(gpu),
                        Err(error) => {
                            gpus.warnings.push(format!("GPU {index} cannot be read ({error}), so it is not offered"))
                        }
                    }
                }
                gpus.nvml = Some(nvml);
            }
        }
        gpus.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        gpus
    }

    pub fn usage(&self, uuid: &str) -> Option<GpuUsage> {
        let device = self.nvml.as_ref()?.device_by_uuid(uuid).ok()?;
        Some(GpuUsage {
            uuid: uuid.into(),
            utilization_percent: device.utilization_rates().ok()?.gpu,
            memory: device.memory_info().map_or(0, |memory| memory.used),
        })
    }
}

fn describe(nvml: &Nvml, index: u32) -> Result<Gpu, NvmlError> {
    let device = nvml.device_by_index(index)?;
    // A GPU that shares the host's memory reports none of its own.
    Ok(Gpu {
        uuid: device.uuid()?,
        model: device.name()?,
        memory: device.memory_info().map_or(0, |memory| memory.total),
    })
}
