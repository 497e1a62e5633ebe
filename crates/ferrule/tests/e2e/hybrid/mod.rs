//! What is special to the `iptables_hybrid` firewall.

mod bridgeless;
mod closed;
mod foreign;
mod inspecting;
mod policy;
mod revoking;
pub mod rights;
mod scene;
mod takeover;
mod writes;

use lab::Test;

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(takeover::takes_over_and_hands_back_on_nft),
        Test::shared(takeover::takes_over_and_hands_back_on_legacy),
        Test::shared(takeover::moving_to_native_clears_the_old_rules),
        Test::shared(bridgeless::flows_filter_them_from_takeover_to_hand_back),
        Test::shared(writes::only_differences_are_written_and_only_to_our_own),
        Test::shared(writes::members_work_without_ipset),
        Test::shared(policy::only_what_the_policy_allows_passes),
        Test::shared(closed::ports_that_iptables_would_not_see_stay_closed),
        Test::shared(closed::a_failed_write_closes_only_the_ports_concerned),
        Test::shared(foreign::a_block_in_front_holds_and_an_accept_does_not),
        Test::shared(inspecting::tells_what_nft_does),
        Test::shared(inspecting::tells_what_legacy_does),
        Test::shared(rights::runs_unprivileged_with_ambient_capabilities),
        Test::shared(rights::runs_unprivileged_through_sudo_and_rootwrap),
    ]
}
