//! The bus against a real RabbitMQ and the real oslo.messaging.

mod cluster;
mod outages;
mod queue_kinds;
mod rpc;
mod support;
mod tls;

use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use lab::Broker;
use libtest_mimic::{Arguments, Trial};

type SharedBroker = Arc<OnceLock<Broker>>;

fn trial(
    name: &str,
    broker: &SharedBroker,
    test: impl AsyncFnOnce(&Broker) + Send + 'static,
) -> Trial {
    let broker = broker.clone();
    Trial::test(name, move || {
        let broker = broker.get_or_init(|| Broker::sandbox().unwrap());
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        Ok(runtime
            .block_on(async { tokio::time::timeout(4 * lab::PATIENCE, test(broker)).await })?)
    })
}

fn main() -> ExitCode {
    let broker = SharedBroker::default();
    macro_rules! trials {
        ($($test:path,)*) => { vec![$(trial(stringify!($test), &broker, $test)),*] };
    }
    let trials = trials![
        rpc::python_serves_our_calls_and_casts,
        rpc::we_serve_pythons_calls_and_casts,
        rpc::a_call_times_out_and_its_method_gets_longer,
        rpc::calls_to_an_absent_server_fail_at_once_and_alone,
        rpc::garbage_and_duplicates_are_dropped,
        rpc::a_flood_waits_in_the_broker_while_calls_go_on,
        rpc::fanouts_are_acknowledged_in_batches_and_none_is_left,
        rpc::our_own_queues_go_with_unsubscribe_and_shutdown,
        queue_kinds::each_kind_agrees_with_oslo_messaging,
        queue_kinds::a_disagreement_names_the_option,
        queue_kinds::stable_names_leave_nothing_behind_after_a_crash,
        queue_kinds::a_lasting_queue_keeps_fanouts_for_the_next_process,
        queue_kinds::a_slow_lasting_queue_is_not_given_up,
        tls::both_sides_check_certificates,
        cluster::the_bus_moves_to_another_node,
        outages::a_deleted_queue_is_a_disconnection,
        outages::a_deleted_exchange_or_binding_is_made_again,
        outages::fanouts_sent_during_a_gap_arrive_after_it,
        outages::queues_drain_during_an_alarm,
        outages::the_loss_of_either_connection_is_a_disconnection,
        outages::silent_and_refusing_hosts_are_passed_over,
        outages::a_frozen_broker_is_left_without_a_trace,
        outages::everything_returns_after_a_broker_crash,
        queue_kinds::a_stream_is_heard_from_its_end_whatever_became_of_it,
    ];
    // The tests share the broker, and some of them disturb it.
    let arguments = Arguments {
        test_threads: Some(1),
        ..Arguments::from_args()
    };
    libtest_mimic::run(&arguments, trials).exit_code()
}
