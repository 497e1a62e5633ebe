//! What the server's side of the agent must know of the switch.

pub(crate) enum SwitchNotice {
    /// Before anything was written to it.
    Identified(SwitchIdentity),
    /// The integration bridge has no flows at all.
    Blank,
    /// It has lost the flows that this agent gave it.
    Restarted,
    Taps(super::taps::FoundTaps),
}

pub(crate) struct SwitchIdentity {
    pub system_id: Option<String>,
    /// It has this agent's [`crate::Mark`].
    pub is_marked: bool,
}
