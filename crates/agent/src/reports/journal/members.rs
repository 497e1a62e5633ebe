//! Changes of the sets' members, summed up. A tenant who boots a thousand guests causes a thousand pushes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use model::{Member, SetId};

use super::{Origin, SHOWN, log_and_record, some_of};
use crate::changes::{Change, Kind, uuid_of};
use crate::support::context::{StepContext, Timer};

/// A set's first change is recorded at once, and those that follow are summed up for this long.
const WINDOW: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Members(BTreeMap<SetId, (Timer, Sum)>);

#[derive(Default)]
struct Sum {
    joined: Tally,
    left: Tally,
    request_ids: Vec<String>,
}

#[derive(Default)]
struct Tally {
    count: usize,
    first: Vec<Member>,
}

impl Members {
    pub fn changed(
        &mut self,
        members: Vec<(SetId, Member, bool)>,
        origin: Origin<'_>,
        cx: &mut StepContext,
    ) {
        let mut sets = BTreeSet::new();
        for (set, member, has_joined) in members {
            let (_, sum) = self.0.entry(set).or_default();
            let tally = if has_joined {
                &mut sum.joined
            } else {
                &mut sum.left
            };
            tally.count += 1;
            if tally.first.len() < SHOWN {
                tally.first.push(member);
            }
            if sets.insert(set) && sum.request_ids.len() < SHOWN {
                sum.request_ids.extend(
                    origin
                        .request_id()
                        .filter(|id| !sum.request_ids.contains(id)),
                );
            }
        }
        for set in sets {
            if let Some((window, sum)) = self.0.get_mut(&set)
                && !window.is_running(cx)
            {
                sum.record(set, cx);
                *window = cx.timer(WINDOW);
            }
        }
    }

    pub fn step(&mut self, cx: &mut StepContext) {
        self.0.retain(|&set, (window, sum)| {
            if window.has_expired(cx) && sum.record(set, cx) {
                *window = cx.timer(WINDOW);
            }
            window.is_running(cx)
        });
    }

    pub fn stop(&mut self, cx: &mut StepContext) {
        for (set, (_, mut sum)) in std::mem::take(&mut self.0) {
            sum.record(set, cx);
        }
    }
}

impl Sum {
    /// Empties it, and returns whether there was anything to record.
    fn record(&mut self, set: SetId, cx: &mut StepContext) -> bool {
        let Self {
            joined,
            left,
            request_ids,
        } = std::mem::take(self);
        let parts = [joined.words("joined"), left.words("left")];
        let parts = Vec::from_iter(parts.into_iter().flatten());
        if parts.is_empty() {
            return false;
        }
        let text = format!("The members of {set} changed: {}", parts.join("; "));
        log_and_record(
            Change {
                request_ids,
                set: Some(uuid_of(set)),
                ..Change::new(Kind::Members, text)
            },
            cx,
        );
        true
    }
}

impl Tally {
    fn words(&self, verb: &str) -> Option<String> {
        let first = self.first.iter().map(|member| member.prefix.to_string());
        (self.count > 0).then(|| format!("{} {verb}", some_of(first, self.count)))
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};
    use std::time::Instant;

    use super::*;
    use crate::Effect;

    #[test]
    fn a_thousand_pushes_make_two_changes() {
        let (mut members, mut cx) = (Members::default(), StepContext::new(Instant::now(), 0));
        let set = SetId::Group(model::Uuid::nil().into());
        for number in 0..1000 {
            let prefix = IpAddr::from(Ipv4Addr::from(number)).into();
            let joined = vec![(set, Member { prefix, mac: None }, true)];
            members.changed(
                joined,
                Origin::Push(Some(&format!("req-{number}"))),
                &mut cx,
            );
            members.step(&mut cx);
        }
        while let Some(time) = cx.next_wake_time() {
            cx.now = time;
            members.step(&mut cx);
        }
        let [Effect::Record(first), Effect::Record(rest)] = &cx.effects[..] else {
            panic!("{:?}", cx.effects);
        };
        assert!(first.text.ends_with(": 0.0.0.0/32 joined") && first.request_ids == ["req-0"]);
        assert!(rest.text.ends_with(" and 991 more joined") && rest.request_ids.len() == SHOWN);
        assert!(members.0.is_empty());
    }
}
