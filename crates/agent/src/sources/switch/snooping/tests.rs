use super::*;

const ONE: Listener = Listener::Port(OfPort(1));
const TWO: Listener = Listener::Port(OfPort(2));
const EVERYTHING: MulticastFilter = MulticastFilter::Everything { muted: false };
const QUERY: u8 = 0x11;
const JOIN: u8 = 0x16;
const LEAVE: u8 = 0x17;

fn vlan() -> LocalVlan {
    LocalVlan::new(5).unwrap()
}

fn uplink() -> Listener {
    Listener::Uplink(vlan())
}

fn group(last: u8) -> [u8; 4] {
    [239, 0, 0, last]
}

fn groups(lasts: impl IntoIterator<Item = u8>) -> MulticastFilter {
    MulticastFilter::Groups(lasts.into_iter().map(|last| group(last).into()).collect())
}

fn fact(listener: Listener, interest: impl Into<Option<MulticastFilter>>) -> Fact {
    Fact::MulticastFilter(listener, interest.into().map(|interest| (vlan(), interest)))
}

fn digest(messages: impl IntoIterator<Item = (Listener, u8, [u8; 4])>) -> Digest {
    let mut digest = Digest::default();
    for (sender, kind, group) in messages {
        let (ofport, tag) = match sender {
            Listener::Port(ofport) => (ofport, vec![]),
            Listener::Uplink(vlan) => (OfPort(100), vec![0x81, 0, 0, vlan.tag() as u8]),
        };
        let header = [8, 0, 0x45, 0, 0, 28, 0, 0, 0, 0, 1, 2, 0, 0, 10, 0, 0, 1];
        let message = [kind, 0, 0, 0];
        let frame = [&[1; 12][..], &tag, &header, &group, &message, &group];
        digest.add(ofport, &frame.concat());
    }
    digest
}

struct Scene {
    snooper: Snooper,
    cx: StepContext,
    hears: bool,
}

impl Scene {
    fn starting() -> Self {
        Self {
            snooper: Snooper::default(),
            cx: StepContext::new(Instant::now(), 1),
            hears: false,
        }
    }

    /// Two ports, plugged while the agent could hear them.
    fn new() -> Self {
        let mut scene = Self::starting();
        scene.hears = true;
        scene.step();
        assert_eq!(scene.plug([1, 2]), []);
        scene
    }

    /// Puts these interfaces on ofports 1 and 2.
    fn plug(&mut self, interfaces: [u128; 2]) -> Vec<Fact> {
        let ports = interfaces.map(|uuid| (Uuid::from_u128(uuid), Some(vlan())));
        (self.snooper).set_ports((1..).map(OfPort).zip(ports).collect());
        self.step()
    }

    fn step(&mut self) -> Vec<Fact> {
        self.snooper.step(self.hears, &mut self.cx)
    }

    fn say(&mut self, messages: impl IntoIterator<Item = (Listener, u8, [u8; 4])>) -> Vec<Fact> {
        self.snooper.hear(digest(messages), self.cx.now);
        self.step()
    }

    /// Steps only when the snooper has asked to be woken.
    fn wait(&mut self, seconds: u64) -> Vec<Fact> {
        let (end, mut facts) = (self.cx.now + Duration::from_secs(seconds), Vec::new());
        while let Some(time) = self.cx.next_wake_time().filter(|&time| time <= end) {
            self.cx.now = time;
            facts.extend(self.step());
        }
        self.cx.now = end;
        assert_eq!(self.step(), [], "it did not ask to be woken");
        facts
    }
}

#[test]
fn only_changes_become_facts_and_a_membership_ages_out() {
    let mut scene = Scene::new();
    let join = [(ONE, JOIN, group(1))];
    assert_eq!(scene.say(join), [fact(ONE, groups([1]))]);
    let unsnooped = [(ONE, JOIN, [224, 0, 0, 18]), (ONE, JOIN, [10, 0, 0, 1])];
    assert_eq!(scene.say(unsnooped), []);
    assert_eq!(scene.wait(200), []);
    assert_eq!(scene.say(join), []);
    assert_eq!(scene.wait(295), []);
    assert_eq!(scene.wait(5), [fact(ONE, None)]);
    assert!(scene.snooper.entries.is_empty() && scene.snooper.published.is_empty());
}

#[test]
fn a_leave_ends_a_ports_membership_and_not_the_uplinks() {
    let mut scene = Scene::new();
    scene.say([ONE, TWO, uplink()].map(|sender| (sender, JOIN, group(1))));
    let leaves = [ONE, uplink()].map(|sender| (sender, LEAVE, group(1)));
    assert_eq!(scene.say(leaves), [fact(ONE, None)]);
    assert_eq!(scene.wait(300), [fact(TWO, None), fact(uplink(), None)]);
}

#[test]
fn a_router_gets_everything_and_keeps_its_own_groups() {
    let mut scene = Scene::new();
    let messages = [(ONE, QUERY, [0; 4]), (ONE, JOIN, group(1))];
    assert_eq!(scene.say(messages), [fact(ONE, EVERYTHING)]);
    assert_eq!(scene.wait(175), []);
    assert_eq!(scene.wait(5), [fact(ONE, groups([1]))]);
}

#[test]
fn a_new_port_on_an_old_ofport_has_joined_nothing() {
    let mut scene = Scene::new();
    scene.say([ONE, TWO].map(|sender| (sender, JOIN, group(1))));
    assert_eq!(scene.plug([3, 2]), [fact(ONE, None)]);
}

#[test]
fn a_join_that_overtakes_its_ports_row_counts() {
    let mut scene = Scene::starting();
    scene.hears = true;
    assert_eq!(scene.say([(ONE, JOIN, group(1))]), []);
    assert_eq!(scene.plug([1, 2]), [fact(ONE, groups([1]))]);
}

#[test]
fn whoever_could_have_joined_unheard_gets_everything_for_an_ageing_period() {
    let all = |interest: Option<MulticastFilter>| {
        [ONE, TWO, uplink()].map(|it| fact(it, interest.clone()))
    };
    let mut scene = Scene::starting();
    assert_eq!(scene.plug([1, 2]), all(Some(EVERYTHING)));
    for _start_then_reconnection in 0..2 {
        assert_eq!(scene.wait(1000), []);
        scene.hears = true;
        scene.step();
        assert_eq!(scene.wait(295), []);
        assert_eq!(scene.wait(5), all(None));
        scene.hears = false;
        assert_eq!(scene.step(), all(Some(EVERYTHING)));
    }
}

#[test]
fn a_port_with_too_many_groups_gets_everything() {
    let mut scene = Scene::new();
    let joins = || (0..128).map(|last| (ONE, JOIN, group(last)));
    assert_eq!(scene.say(joins()), [fact(ONE, groups(0..128))]);
    assert_eq!(scene.say(joins()), []);
    assert_eq!(
        scene.say([ONE, TWO].map(|sender| (sender, JOIN, group(128)))),
        [fact(ONE, EVERYTHING), fact(TWO, groups([128]))]
    );
    assert_eq!(scene.snooper.entries[&ONE].groups.len(), MOST_GROUPS);
}

#[test]
fn a_chattering_port_is_muted_alone_and_loses_nothing() {
    let mut scene = Scene::new();
    let chatter = |count| std::iter::repeat_n((ONE, JOIN, group(1)), count);
    assert!(digest(chatter(5000)).0[&ONE].records.len() <= BUDGET);

    assert_eq!(scene.say(chatter(400)), [fact(ONE, groups([1]))]);
    scene.wait(10);
    assert_eq!(scene.say(chatter(400)), []);
    assert_eq!(
        scene.say(chatter(101).chain([(TWO, JOIN, group(2))])),
        [
            fact(ONE, MulticastFilter::Everything { muted: true }),
            fact(TWO, groups([2]))
        ]
    );
    assert_eq!(scene.wait(60), [fact(ONE, EVERYTHING)]);
    assert_eq!(scene.wait(295), [fact(TWO, None)]);
    assert_eq!(scene.wait(5), [fact(ONE, None)]);
}

#[test]
fn the_bridges_ageing_time_is_followed() {
    let seconds = ["0", "soon", "1", "600", "9999"].map(|it| Some(read_ageing(it)?.as_secs()));
    assert_eq!(seconds, [None, None, Some(15), Some(600), Some(3600)]);
    let mut scene = Scene::new();
    scene.snooper.ageing = read_ageing("600");
    scene.say([(ONE, JOIN, group(1))]);
    assert_eq!(scene.wait(595), []);
    assert_eq!(scene.wait(5), [fact(ONE, None)]);
}
