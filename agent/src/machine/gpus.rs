//! NVIDIA GPUs, through NVML, which is loaded at run time if it is there.

use anyhow::ensure;
use nvml_wrapper::{
    Device, Nvml,
    enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor},
    error::NvmlError,
};
use runyard_proto::{Gpu, GpuUsage, WithheldGpu, text};

#[derive(Default)]
pub(crate) struct Gpus {
    nvml: Option<Nvml>,
    /// Those that are offered.
    pub found: Vec<Gpu>,
    pub warnings: Vec<String>,
}

impl Gpus {
    /// `only` has numbers as `nvidia-smi` shows them, or UUIDs, or `none`. Empty means all.
    pub fn discover(only: &[String]) -> anyhow::Result<Self> {
        let mut gpus = Self::default();
        let mut unknown: Vec<_> = only.iter().map(|name| name.trim()).filter(|name| *name != "none").collect();
        match Nvml::init().and_then(|nvml| Ok((nvml.device_count()?, nvml))) {
            // No library means an ordinary machine with no GPU.
            Err(NvmlError::LibloadingError(_)) => {}
            Err(error) => gpus
                .warnings
                .push(format!("NVML is installed but failed ({error}), so no GPU is offered; check `nvidia-smi`")),
            Ok((count, nvml)) => {
                for index in (0..count).filter(|index| is_allotted(count, *index)) {
                    let gpu = describe(&nvml, index);
                    let is_it =
                        |name: &mut &str| name.parse() == Ok(index) || gpu.as_ref().is_ok_and(|it| it.uuid == *name);
                    match (unknown.extract_if(.., is_it).count() > 0 || only.is_empty(), gpu) {
                        (false, _) => {}
                        (true, Ok(gpu)) => gpus.found.push(gpu),
                        (true, Err(error)) => {
                            gpus.warnings.push(format!("GPU {index} cannot be used ({error}), so it is not offered"))
                        }
                    }
                }
                gpus.nvml = Some(nvml);
            }
        }
        let is_name = |name: &&str| name.parse::<u32>().is_ok() || name.starts_with("GPU-");
        ensure!(
            unknown.iter().all(is_name),
            "`--gpus` takes numbers or UUIDs as `nvidia-smi -L` shows them, or `none`"
        );
        // A GPU that has died must not keep the agent from adopting its runs.
        if !unknown.is_empty() {
            gpus.warnings.push(format!(
                "`--gpus` names {}, which NVML does not have; see `nvidia-smi -L`",
                text::some_of(unknown)
            ));
        }
        gpus.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(gpus)
    }

    /// Whether a plain process could find any, offered or not.
    pub fn has_driver(&self) -> bool {
        self.nvml.is_some()
    }

    pub fn usage(&self, uuid: &str) -> Option<GpuUsage> {
        let device = self.nvml.as_ref()?.device_by_uuid(uuid).ok()?;
        Some(GpuUsage {
            uuid: uuid.into(),
            utilization_percent: device.utilization_rates().ok()?.gpu,
            memory: device.memory_info().map_or(0, |memory| memory.used),
            power_watts: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1000.0),
            temperature_celsius: device.temperature(TemperatureSensor::Gpu).ok(),
        })
    }

    /// Why the GPU is unfit for a new run.
    pub fn trouble(&self, uuid: &str) -> Option<WithheldGpu> {
        let broken = |reason| Some(WithheldGpu { reason, is_broken: true });
        let device = self.nvml.as_ref()?.device_by_uuid(uuid);
        // This count starts again when the GPU is reset. Many GPUs keep none.
        let errors = |device: &Device| device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile);
        match device.map(|device| (errors(&device), device)) {
            Err(error) | Ok((Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired)), _)) => {
                broken(format!("has vanished ({error})"))
            }
            Ok((Ok(count @ 1..), _)) => {
                broken(format!("has had {}", text::counted(count, "uncorrectable memory error")))
            }
            Ok((_, device)) => {
                Some(WithheldGpu { reason: format!("is used by process {}", stranger(&device)?), is_broken: false })
            }
        }
    }
}

/// A desktop's programs also draw, and an MPS server is only there for others.
fn stranger(device: &Device) -> Option<u32> {
    let drawing = device.running_graphics_processes().unwrap_or_default();
    let is_server =
        |pid| std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it.starts_with("nvidia-cuda-mps"));
    let computing = device.running_compute_processes().ok()?.into_iter().map(|process| process.pid);
    computing.filter(|pid| !is_server(*pid) && drawing.iter().all(|other| other.pid != *pid)).min()
}

/// Where Slurm does not hide the GPUs of other jobs, it only names this job's.
fn is_allotted(visible: u32, index: u32) -> bool {
    let Ok(allotted) = std::env::var("SLURM_JOB_GPUS") else { return true };
    allotted.split(',').count() >= visible as usize || allotted.split(',').any(|number| number.parse() == Ok(index))
}

fn describe(nvml: &Nvml, index: u32) -> anyhow::Result<Gpu> {
    let device = nvml.device_by_index(index)?;
    ensure!(!device.mig_mode().is_ok_and(|mode| mode.current == 1), "it is in MIG mode");
    // A GPU that shares the host's memory reports none of its own.
    Ok(Gpu {
        uuid: device.uuid()?,
        model: device.name()?,
        memory: device.memory_info().map_or(0, |memory| memory.total),
    })
}
