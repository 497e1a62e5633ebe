//! Answers an [`crate::Inspector`]'s questions, in the helper or in a process that needs none.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::collector::Listener;
use super::follower::Follower;
use super::protocol::{Answer, Question, Reply};
use super::tools::{self, Tools};
use super::{conntrack, host, sweep};
use crate::inspect::listing::Listing;
use crate::inspect::sets::Sets;
use crate::inspect::walk::{TABLES, Walker};
use crate::inspect::{copies, guests};
use crate::{
    BridgedPacket, ConnectionCounts, CountedRule, Device, DroppedPacket, Error, Family, Fate,
    GuestRules, RuleTrace,
};

const MOST_PACKETS: usize = 256;
const MOST_ADDRESSES: usize = 1 << 16;
/// How soon a new port, or a chain that was rewritten, is followed.
const RENEWAL: Duration = Duration::from_secs(2);
/// A write of copies fails, or misplaces them, if the agent rewrites their chain just then.
const MOST_WRITES: usize = 3;

#[derive(Default)]
pub(super) struct Inspection {
    /// Opened when first needed, since conntrack can be read without them.
    tools: Option<Tools>,
    /// With the time at which the copies were last seen to.
    following: Option<(Follower, Instant)>,
    log: Listener,
}

impl Inspection {
    pub async fn answer(&mut self, question: &Question) -> Reply {
        match question {
            Question::Trace(packets) => self.trace(packets).await.map(Answer::Traces),
            Question::Guests => self.guests().await.map(Answer::Guests),
            Question::Follow(true) => self.follow().await.map(|()| Answer::Done),
            Question::Follow(false) => self.unfollow().await.map(|()| Answer::Done),
            Question::DroppedPackets => self.dropped_packets().await.map(Answer::Dropped),
            Question::LoggedPackets => self.log.packets().await.map(Answer::Logged),
            Question::Connections(asked) => connections(asked.clone()).await.map(Answer::Counts),
        }
    }

    /// For a helper whose agent has gone.
    pub async fn close(&mut self) {
        if self.following.is_some() {
            _ = self.unfollow().await;
        }
    }

    async fn tools(&mut self) -> Result<&Tools, Error> {
        let tools = match self.tools.take() {
            Some(tools) => tools,
            None => Tools::open(false).await?,
        };
        Ok(self.tools.insert(tools))
    }

    async fn trace(&mut self, packets: &[BridgedPacket]) -> Result<Vec<RuleTrace>, Error> {
        check(packets).map_err(Error::Refused)?;
        let (tools, protocols) = (self.tools().await?, tools::protocols());
        let mut listings = BTreeMap::new();
        for &family in tools.families() {
            if packets.iter().any(|it| it.family() == family) {
                let own = tools.list(family, &TABLES).await?;
                let rival = tools.list_rival(family, &TABLES).await;
                listings.insert(family, Vec::from_iter([own].into_iter().chain(rival)));
            }
        }
        let mut sets = Sets::about(packets.iter().flat_map(|it| [it.source, it.destination]));
        tools.list_sets(|line| sets.read_line(line)).await?;
        let trace = |packet: &BridgedPacket| {
            let Some(listings) = listings.get(&packet.family()) else {
                return RuleTrace::unknown("the host's kernel runs without IPv6".into());
            };
            let walker = Walker {
                listings,
                sets: &sets,
                protocols: &protocols,
            };
            unseen(packet).unwrap_or_else(|| walker.trace(packet))
        };
        Ok(packets.iter().map(trace).collect())
    }

    async fn guests(&mut self) -> Result<BTreeMap<Device, GuestRules>, Error> {
        let (tools, protocols) = (self.tools().await?, tools::protocols());
        let mut found = BTreeMap::new();
        for &family in tools.families() {
            let listing = whole(tools.list(family, &TABLES).await?)?;
            guests::add(&mut found, &listing, &protocols);
        }
        Ok(found)
    }

    async fn follow(&mut self) -> Result<(), Error> {
        let follower = match self.following.take() {
            Some((follower, _)) if follower.is_running() => follower,
            _ => Follower::start()?,
        };
        if let Err(cause) = write_copies(self.tools().await?, Some(&follower)).await {
            _ = self.unfollow().await;
            return Err(Error::Refused(format!(
                "cannot copy dropped packets, which needs the modules xt_NFLOG and xt_limit: {cause}"
            )));
        }
        self.following = Some((follower, Instant::now()));
        Ok(())
    }

    async fn unfollow(&mut self) -> Result<(), Error> {
        self.following = None;
        write_copies(self.tools().await?, None).await
    }

    async fn dropped_packets(&mut self) -> Result<Vec<DroppedPacket>, Error> {
        // This helper may have replaced the one that was told to follow.
        if !(self.following.as_ref()).is_some_and(|it| it.0.is_running()) {
            self.follow().await?;
        }
        let (Some((follower, renewed)), Some(tools)) = (&mut self.following, &self.tools) else {
            return Ok(Vec::new());
        };
        if renewed.elapsed() >= RENEWAL {
            // The other ports are still followed, and the next renewal tries again.
            _ = write_copies(tools, Some(follower)).await;
            *renewed = Instant::now();
        }
        Ok(follower.take())
    }
}

fn check(packets: &[BridgedPacket]) -> Result<(), String> {
    if packets.len() > MOST_PACKETS {
        return Err(format!("cannot trace over {MOST_PACKETS} packets at once"));
    }
    packets
        .iter()
        .try_for_each(|packet| match packet.guest.as_str() {
            name if !name.starts_with("tap") => Err(format!("{name} is no guest's tap")),
            _ if packet.source.is_ipv4() != packet.destination.is_ipv4() => {
                Err("a packet's addresses must be of one IP version".into())
            }
            _ => Ok(()),
        })
}

/// The trace of a packet that its bridge does not show to iptables.
fn unseen(packet: &BridgedPacket) -> Option<RuleTrace> {
    let bridge = packet.device("qbr");
    let fault = host::bridge_is_filtered(&bridge, packet.family()).err()?;
    let step = CountedRule {
        table: "bridge".into(),
        chain: bridge,
        rule: format!("iptables does not see the packet, since {fault}"),
        packets: 0,
    };
    Some(RuleTrace {
        steps: vec![step],
        fate: Fate::Accepted,
        admitted_from_source: None,
    })
}

fn whole(listing: Listing) -> Result<Listing, Error> {
    match listing.flaw {
        Some(flaw) => Err(Error::Refused(flaw)),
        None => Ok(listing),
    }
}

/// Without a follower, removes the copies.
pub(super) async fn write_copies(tools: &Tools, follower: Option<&Follower>) -> Result<(), Error> {
    let mut outcome = Ok(());
    for &family in tools.families() {
        outcome = outcome.and(write_copies_of(family, tools, follower).await);
    }
    outcome
}

async fn write_copies_of(
    family: Family,
    tools: &Tools,
    follower: Option<&Follower>,
) -> Result<(), Error> {
    let (protocols, mut outcome) = (tools::protocols(), Ok(()));
    for _ in 0..MOST_WRITES {
        let listing = whole(tools.list(family, &["filter"]).await?)?;
        let changes = copies::changes(&listing, follower.is_some(), &protocols);
        if changes.commands.is_empty() {
            return Ok(());
        }
        let script = format!("*filter\n{}COMMIT\n", changes.commands);
        outcome = tools.restore(family, &[], &script).await;
        // A misplaced copy may have caught packets that were not dropped.
        if let Some(follower) = follower.filter(|_| changes.deletes) {
            follower.take();
        }
    }
    outcome
}

pub(super) async fn connections(asked: Vec<(u16, IpAddr)>) -> Result<ConnectionCounts, Error> {
    if asked.len() > MOST_ADDRESSES {
        let cause = format!("cannot count for over {MOST_ADDRESSES} addresses at once");
        return Err(Error::Refused(cause));
    }
    let work = tokio::task::spawn_blocking(move || conntrack::count(&asked));
    let ended = |error| Error::Unavailable(format!("the count ended early: {error}"));
    work.await.map_err(ended)?.map_err(sweep::unavailable)
}
