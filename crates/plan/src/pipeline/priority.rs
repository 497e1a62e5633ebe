//! The priorities of flows, grouped by the tables that they are used in.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Priority(pub u16);

pub const DEFAULT: Priority = Priority(0);
/// The one kind of flow in its table, above the default.
pub const PLAIN: Priority = Priority(1);
pub const LEARNED: Priority = Priority(1);
pub const POPULATED: Priority = Priority(2);
pub const ANNOUNCEMENT: Priority = Priority(2);
pub const ALLOWED_SOURCE: Priority = Priority(2);
pub const UNTRANSLATED: Priority = Priority(2);
/// Above the drop that takes its place without distributed routing, so that it can be held.
pub const TO_ROUTER_CHECK: Priority = Priority(3);
pub const TO_LOCAL_VLAN: Priority = Priority(3);
pub const TO_PROVIDER_VLAN: Priority = Priority(4);
pub const CHECK_MAC: Priority = Priority(9);
pub const CHECK_NEIGHBOUR: Priority = Priority(10);
/// Above whatever would forward the frame, in any of the tables that drop it.
pub const HIDDEN_TAG: Priority = Priority(110);
/// Picks a queue and looks at the table again, so above whatever forwards.
pub const ENQUEUE: Priority = Priority(200);
/// Keeps a guest's tags from a Linux bridge's port.
pub const GUEST_TAG_AT_ENTRY: Priority = Priority(65534);
pub const CLOSED_PORT: Priority = Priority(65534);
pub const DEAD_VLAN: Priority = Priority(65535);

// Diagnosis.
/// In ENTRY and DROPPED, the first of the priorities of temporary flows that copy packets.
pub const WATCH: Priority = Priority(65500);
pub const STRAY_PATH_PROBE: Priority = Priority(65499);
/// In LEARN.
pub const PATH_PROBE: Priority = Priority(3);
/// In DROPPED.
pub const OWN_FLOOD: Priority = Priority(2);

// Logging, in ACCEPTED and DROPPED, and above the accepts of EGRESS_RULES and INGRESS_RULES.
pub const UNLOGGED_FLOOD: Priority = Priority(152);
pub const LOG: Priority = Priority(151);

// Live migration. What it learns is in CANARY, OUTBOUND and the tables of the tunnel types.
pub const MIGRATED: Priority = Priority(3);
/// In ENTRY.
pub const ANNOUNCE_SUBPORTS: Priority = Priority(150);
/// In SWITCHING, above whatever forwards.
pub const ARRIVAL_RARP: Priority = Priority(106);
pub const ARRIVAL: Priority = Priority(105);
/// In the tables of the tunnel types.
pub const RELAY_RARP: Priority = Priority(6);
pub const RELAY_MULTICAST: Priority = Priority(5);
pub const RELAY_UNICAST: Priority = Priority(4);
pub const FLOOD_TO_TARGETS: Priority = Priority(2);
/// In FLOOD.
pub const RELAYED_TO_LOCAL_PORT: Priority = Priority(2);

// Distributed routing, on the uplinks.
pub const TO_ROUTER: Priority = Priority(2);
pub const STAYS_LOCAL: Priority = Priority(3);
pub const UNLEARNED: Priority = Priority(2);

// Distributed routing, in ENTRY and the four tables after it. The stock agent's flows leave a
// provider's VLAN on the frame, so ours must come before its 5 and 20.
pub const FROM_HOST_BY_TUNNEL: Priority = Priority(2);
pub const FROM_HOST_BY_PROVIDER: Priority = Priority(4);
pub const TO_HOST: Priority = Priority(5);
pub const ARP_TO_ROUTER: Priority = Priority(6);
pub const ADMIT_ROUTED: Priority = Priority(21);
pub const RESTORE_ROUTER: Priority = Priority(22);

// Distributed routing's part of SWITCHING, around the stock agent's deliveries at 20.
pub const STRAY_ROUTER: Priority = Priority(19);
pub const ROUTED_TO_PAIR: Priority = Priority(21);
pub const ROUTED_TO_PORT: Priority = Priority(22);

// Local IPs: the ways in from ENTRY, LOCAL_EGRESS, SWITCHING and EGRESS_SWITCHING.
pub const TO_LOCAL_EGRESS: Priority = Priority(8);
pub const STEER: Priority = Priority(11);
pub const TRANSLATE_WITHOUT_FIREWALL: Priority = Priority(13);
pub const TRANSLATE: Priority = Priority(135);
// LOCAL_IP, above the stock agent's flows.
pub const LEARNED_FRAGMENTS: Priority = Priority(31);
pub const LEARNED_REPLY: Priority = Priority(30);
pub const NOT_SERVED: Priority = Priority(29);
pub const COMMIT_CALL: Priority = Priority(28);
pub const TRACKED_CALL: Priority = Priority(27);
pub const DAMAGED: Priority = Priority(27);
pub const SESSION_CALL: Priority = Priority(26);
pub const CALL: Priority = Priority(25);
pub const LEARNED_ANSWER: Priority = Priority(25);
pub const CALL_IN_PROJECT: Priority = Priority(24);
pub const ANSWER: Priority = Priority(24);
pub const DIRECT: Priority = Priority(22);
pub const NEXT_STEP: Priority = Priority(21);

// PACKET_RATE and BANDWIDTH. The stock agent's flows, at 100, win while both are there, so no
// frame is counted twice.
pub const QOS_MARKED: Priority = Priority(91);
pub const QOS_SENDER: Priority = Priority(90);
pub const QOS_ADDRESSEE: Priority = Priority(80);

// Taps, in ENTRY.
pub const TO_MONITOR: Priority = Priority(25);
pub const STRAY_COPY: Priority = Priority(24);
/// In SWITCHING and EGRESS_SWITCHING, above whatever forwards.
pub const TAP_SENDER: Priority = Priority(161);
pub const TAP_UPLINK: Priority = Priority(160);
pub const TAP_FILTERED: Priority = Priority(160);
/// In SWITCHING, for frames that will not come to EGRESS_SWITCHING.
pub const TAP_BEFORE_NORMAL: Priority = Priority(2);
/// In COPIES, above the stock agent's flows.
pub const UNCOPIED_PROBE: Priority = Priority(104);
pub const UNTAG_COPY: Priority = Priority(103);
pub const TAPPED: Priority = Priority(102);
pub const TAPPED_MULTICAST: Priority = Priority(101);
pub const NOT_TAPPED: Priority = Priority(100);
/// In OUTBOUND. The second is learned, as MIGRATED is.
pub const OFFER_COPY: Priority = Priority(2);
pub const DIRECT_COPY: Priority = MIGRATED;
/// In the tables of the tunnel types.
pub const COPY_FROM_HOST: Priority = Priority(120);

// Snooping's part of SWITCHING, above whatever forwards.
pub const MUTE_REPORTS: Priority = Priority(131);
pub const COPY_REPORTS: Priority = Priority(130);

// The guests' services in SWITCHING. A starting stock agent's own are at this priority or above.
pub const TO_SERVICE: Priority = Priority(101);

// The firewall's part of SWITCHING.
pub const FROM_PORT: Priority = Priority(100);
pub const LEARN_FROM_UPLINK: Priority = Priority(95);
pub const TO_PORT: Priority = Priority(90);
pub const SHARED_FROM_UPLINK: Priority = Priority(88);
pub const TO_PAIR: Priority = Priority(87);
/// Below distributed routing's flows.
pub const FROM_UPLINK: Priority = Priority(15);
pub const NOT_FROM_UPLINK: Priority = Priority(14);

// EGRESS_BASE.
pub const EXEMPT_SOURCE: Priority = Priority(95);
pub const OWN_SOURCE: Priority = Priority(65);

// EGRESS_RULES and INGRESS_RULES. A starting stock agent installs its drops before its rules, all
// at 77 or below, so whatever accepts must be above that.
pub const ECHO_FRAGMENT: Priority = Priority(210);
pub const IMPERSONATION: Priority = Priority(200);
pub const EXEMPT: Priority = Priority(190);
pub const UNSPECIFIED_SOURCE: Priority = Priority(180);
pub const OWN_TARGET: Priority = Priority(170);
pub const FOREIGN_TARGET: Priority = Priority(160);
pub const STRAY_RESET: Priority = Priority(155);
pub const ACCEPT_PROBE: Priority = Priority(154);
pub const RELATED: Priority = Priority(150);
pub const SIGN_ACCEPTED: Priority = Priority(149);
pub const ACCEPT_AS_IS: Priority = Priority(148);
pub const ACCEPT_UNSIGNED: Priority = Priority(147);
pub const ACCEPT_SIGNED: Priority = Priority(146);
pub const ACCEPT: Priority = Priority(145);
pub const EVALUATE: Priority = Priority(144);
pub const GROUP_LIST: Priority = Priority(143);
pub const SKIP_GROUP: Priority = Priority(142);
pub const RULE: Priority = Priority(141);
/// The first of `CLAUSE_LANES` priorities.
pub const CLAUSES: Priority = Priority(125);
pub const CLAUSE_LANES: u16 = 16;
/// Keeps a look-up for the port's groups or rules from any other agent's flows.
pub const NO_MATCH: Priority = Priority(124);
// Below the stock agent's flows, which decide while they are there.
pub const PROBE: Priority = Priority(26);
pub const RECONSIDER: Priority = Priority(25);
pub const NOT_INHERITED: Priority = Priority(24);
pub const INHERITED_CALL: Priority = Priority(23);
pub const FOREIGN_REPLY: Priority = Priority(22);
pub const STAYS_CUT: Priority = Priority(21);
pub const REOPEN: Priority = Priority(20);

// EGRESS_SWITCHING. The stock agent delivers to filters at 100, commits at 90, and leaves the
// rest of what each port sends to NORMAL at 80.
pub const BATCH: Priority = Priority(142);
pub const DELIVER: Priority = Priority(141);
pub const GONE_PORT: Priority = Priority(140);
pub const SWITCHED_NETWORK: Priority = Priority(130);
pub const MIGRATING_FROM_UPLINK: Priority = Priority(126);
pub const LOCATE_MIGRATING: Priority = Priority(125);
pub const PRIORITY_TAG: Priority = Priority(121);
pub const LEARN_FROM_PORT: Priority = Priority(120);
pub const REASSEMBLED: Priority = Priority(110);
pub const TO_PLAIN_PORT: Priority = Priority(101);
pub const TO_LOCAL_PORT: Priority = Priority(100);
pub const SIGN_SWITCHED: Priority = Priority(99);
pub const COMMIT: Priority = Priority(98);
pub const SHARED_MAC: Priority = Priority(97);
pub const TO_LOCAL_PAIR: Priority = Priority(96);
pub const GUEST_TAG: Priority = Priority(95);
pub const AT_OTHER_END: Priority = Priority(94);
pub const EXEMPT_MULTICAST: Priority = Priority(79);
pub const IP_MULTICAST: Priority = Priority(78);
pub const OTHER_MULTICAST: Priority = Priority(77);
pub const RETAG: Priority = Priority(76);
pub const UNSWITCHED: Priority = Priority(75);
pub const LINK_LOCAL_GROUP: Priority = Priority(64);
pub const JOINED_GROUP: Priority = Priority(63);
pub const EVERY_GROUP: Priority = Priority(62);
pub const UNREGISTERED_GROUP: Priority = Priority(61);
pub const FLOOD: Priority = Priority(60);
pub const LEARNED_MAC: Priority = Priority(51);
pub const UNKNOWN_UNICAST: Priority = Priority(50);

// INGRESS_BASE.
pub const EXEMPT_INGRESS: Priority = Priority(100);
pub const STATELESS_INGRESS: Priority = Priority(92);
pub const TRACK_INGRESS: Priority = Priority(90);
pub const TRACKED_INGRESS: Priority = Priority(80);
