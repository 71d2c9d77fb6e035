//! What the scheduler notes about a run, beside the job that the run was given.

use std::borrow::Cow;

use runyard_proto::JobSpec;

// The notes are stored in the job's record, as these properties.
const REUSE_REASON: &str = "runyard.reuse";
const IS_OBSERVED: &str = "runyard.observes";
const POINT: &str = "runyard.point";
const IS_UNRESOLVED: &str = "runyard.unresolved";
const HAS_FILLED_MACROS: &str = "runyard.macros_filled";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunNotes {
    /// Why a pipeline's step was or was not reused.
    pub reuse_reason: Option<String>,
    /// A later step may reuse the run or its parent, so the run's attempts record what they find
    /// outside the job, such as the image behind a tag.
    pub is_observed: bool,
    /// Where a trial lies in its sweep's search space, as JSON.
    pub point: Option<String>,
    /// The run was refused before its job was resolved, so nothing in the job can be trusted.
    pub is_unresolved: bool,
    /// The job's macros have been replaced by one run's name or trigger time.
    pub has_filled_macros: bool,
}

impl RunNotes {
    pub(super) fn take_from(stored: &mut JobSpec) -> Self {
        let properties = &mut stored.properties;
        Self {
            reuse_reason: properties.remove(REUSE_REASON),
            is_observed: properties.remove(IS_OBSERVED).is_some(),
            point: properties.remove(POINT),
            is_unresolved: properties.remove(IS_UNRESOLVED).is_some(),
            has_filled_macros: properties.remove(HAS_FILLED_MACROS).is_some(),
        }
    }

    /// Replaces any property of a user's that would be read back as a note.
    pub(super) fn put_into(&self, stored: &mut Cow<JobSpec>) {
        let values = [
            (REUSE_REASON, self.reuse_reason.as_deref()),
            (IS_OBSERVED, self.is_observed.then_some("")),
            (POINT, self.point.as_deref()),
            (IS_UNRESOLVED, self.is_unresolved.then_some("true")),
            (HAS_FILLED_MACROS, self.has_filled_macros.then_some("true")),
        ];
        for (key, value) in values {
            // Most runs have no notes, and their jobs need no copy.
            if stored.properties.get(key).map(String::as_str) == value {
                continue;
            }
            let properties = &mut stored.to_mut().properties;
            match value {
                Some(value) => properties.insert(key.into(), value.into()),
                None => properties.remove(key),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job_with(properties: &[(&str, &str)]) -> JobSpec {
        let properties = properties.iter();
        JobSpec {
            properties: properties
                .map(|&(key, value)| (key.into(), value.into()))
                .collect(),
            ..JobSpec::default()
        }
    }

    #[test]
    fn notes_are_stored_as_release_0_1_0_stored_them() {
        let stored = job_with(&[
            ("team", "vision"),
            ("runyard.reuse", "Not reused."),
            ("runyard.observes", ""),
            ("runyard.point", "{}"),
            ("runyard.unresolved", "true"),
            ("runyard.macros_filled", "true"),
        ]);
        let mut job = stored.clone();
        let notes = RunNotes::take_from(&mut job);
        let expected = RunNotes {
            reuse_reason: Some("Not reused.".into()),
            is_observed: true,
            point: Some("{}".into()),
            is_unresolved: true,
            has_filled_macros: true,
        };
        assert_eq!(notes, expected);
        assert_eq!(job, job_with(&[("team", "vision")]));

        let mut job = Cow::Owned(job);
        notes.put_into(&mut job);
        assert_eq!(*job, stored);
    }

    #[test]
    fn a_users_property_does_not_become_a_note() {
        let mut job = Cow::Owned(job_with(&[("runyard.reuse", "Reused mine.")]));
        RunNotes::default().put_into(&mut job);
        assert_eq!(RunNotes::take_from(job.to_mut()), RunNotes::default());
    }
}
