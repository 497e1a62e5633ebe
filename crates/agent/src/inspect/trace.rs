//! What to trace of a conversation on this host.

use model::{Direction, MacAddr};
use plan::BridgeId;

use super::attachments::OpenPort;
use super::ports::rule;
use crate::agent::Agent;
use crate::diagnosis::frames::Frame;
use crate::diagnosis::plan::LocalEnd;
use crate::diagnosis::{Conversation, Fault, Station, TracePlan};

impl Agent {
    /// `None` if it is elsewhere.
    pub fn local_port(&self, station: &Station) -> Result<Option<OpenPort>, Fault> {
        let Some(id) = station.port else {
            return Ok(None);
        };
        match &station.host {
            Some(host) if *host == self.server.options.host => self.open_port(id).map(Some),
            Some(_) => Ok(None),
            None => Ok(self.open_port(id).ok()),
        }
    }

    /// `None` if neither station is on this host.
    pub fn plan_trace(&self, conversation: &Conversation) -> Result<Option<TracePlan>, Fault> {
        let (from, to) = (&conversation.from, &conversation.to);
        let ports = [self.local_port(from)?, self.local_port(to)?];
        let Some(local) = ports.iter().flatten().next() else {
            return Ok(None);
        };
        let frames = conversation.frames();
        let uplink = self.planner.config().uplink(&local.segment);
        let bridges = [BridgeId::Integration].into_iter().chain(uplink);
        let end = |is_opener: bool| {
            let port = ports[usize::from(!is_opener)].as_ref()?;
            Some(self.local_end(port, is_opener, &frames))
        };
        Ok(Some(TracePlan {
            conversation: conversation.clone(),
            ends: [end(true), end(false)],
            bridges: bridges.filter_map(|id| self.wiring(id)).collect(),
            vlan: local.vlan.tag(),
            segment: local.segment.clone(),
            frames,
        }))
    }

    fn local_end(&self, open: &OpenPort, is_opener: bool, frames: &[Frame]) -> LocalEnd {
        let (attachment, port) = (&open.attachment, open.port.as_ref());
        let groups = port.and_then(|port| self.planner.groups_of(&attachment.name, port));
        let allowing = |frame: &Frame| {
            let (direction, remote_mac): (_, MacAddr) = match frame.kind.is_forward() == is_opener {
                true => (Direction::Egress, frame.destination_mac),
                false => (Direction::Ingress, frame.source_mac),
            };
            // A stateful port's answers need no rule.
            let (enforcer, _) =
                (attachment.filter).filter(|it| !frame.is_reply || it.1.is_none())?;
            let (groups, packet) = (groups.as_ref()?, frame.for_rules()?);
            let rules =
                (self.planner).rules_allowing(groups, enforcer, direction, &packet, remote_mac);
            Some(rules.into_iter().take(1).map(|it| rule(it)).collect())
        };
        LocalEnd {
            label: open.label(),
            ofport: open.ofport,
            tap: attachment.tap,
            is_waiting: open.is_waiting,
            allowing: (frames.iter().map(|it| allowing(it).unwrap_or_default())).collect(),
            groups,
        }
    }
}
