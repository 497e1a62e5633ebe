//! Why a configuration cannot be used.

use std::fmt;

use oslo::config::Fault;

/// Everything that is wrong with the configuration.
#[derive(Clone, Debug)]
pub struct SettingsError {
    pub faults: Vec<Fault>,
    /// Shown too, since an ignored line often explains a fault.
    pub notices: Vec<Fault>,
}

impl fmt::Display for SettingsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the configuration cannot be used:")?;
        self.faults
            .iter()
            .try_for_each(|fault| write!(f, "\n  {fault}"))?;
        self.notices
            .iter()
            .try_for_each(|notice| write!(f, "\n  note: {notice}"))
    }
}

impl std::error::Error for SettingsError {}

impl From<Vec<Fault>> for SettingsError {
    fn from(faults: Vec<Fault>) -> Self {
        Self {
            faults,
            notices: Vec::new(),
        }
    }
}
