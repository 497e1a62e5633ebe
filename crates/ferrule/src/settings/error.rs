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
        for fault in &self.faults {
            write!(f, "\n  {fault}")?;
        }
        for notice in &self.notices {
            write!(f, "\n  note: {notice}")?;
        }
        Ok(())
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
