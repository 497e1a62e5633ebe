//! The tables and columns that are monitored.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use uuid::Uuid;

use crate::datum::Datum;

/// A column of keys and values.
pub type Map = BTreeMap<String, String>;

pub(crate) trait Row: Default + PartialEq {
    const TABLE: &str;
    const COLUMNS: &[&str];

    /// Sets one column; `None` if the column is unknown or the value has the wrong type.
    fn decode(&mut self, column: &str, json: Value) -> Option<()>;

    /// Applies those columns of `difference` that are listed.
    fn patch(&mut self, difference: Self, columns: &[&str]);
}

macro_rules! column {
    ($field:ident) => {
        stringify!($field)
    };
    ($field:ident $name:literal) => {
        $name
    };
}

macro_rules! row {
    ($(#[$doc:meta])* $row:ident in $table:literal {
        $($(#[$field_doc:meta])* $field:ident $(as $name:literal)?: $type:ty,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub struct $row {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl Row for $row {
            const TABLE: &str = $table;
            const COLUMNS: &[&str] = &[$(column!($field $($name)?)),*];

            fn decode(&mut self, column: &str, json: Value) -> Option<()> {
                match column {
                    $(column!($field $($name)?) => self.$field = Datum::decode(json)?,)*
                    _ => return None,
                }
                Some(())
            }

            fn patch(&mut self, difference: Self, columns: &[&str]) {
                $(if columns.contains(&column!($field $($name)?)) {
                    self.$field.patch(difference.$field);
                })*
            }
        }
    };
}

row! {
    /// The one row that describes the switch as a whole.
    OpenVswitch in "Open_vSwitch" {
        next_cfg: i64,
        /// ovs-vswitchd copies `next_cfg` here once it has applied the database.
        cur_cfg: i64,
        datapath_types: BTreeSet<String>,
        iface_types: BTreeSet<String>,
        other_config: Map,
        external_ids: Map,
        ovs_version: Option<String>,
    }
}

row! {
    Bridge in "Bridge" {
        name: String,
        ports: BTreeSet<Uuid>,
        controller: BTreeSet<Uuid>,
        fail_mode: Option<String>,
        datapath_type: String,
        datapath_id: Option<u64>,
        protocols: BTreeSet<String>,
        mcast_snooping_enable: bool,
        other_config: Map,
        external_ids: Map,
    }
}

row! {
    Port in "Port" {
        name: String,
        interfaces: BTreeSet<Uuid>,
        tag: Option<u16>,
        trunks: BTreeSet<u16>,
        vlan_mode: Option<String>,
        qos: Option<Uuid>,
        other_config: Map,
    }
}

row! {
    Interface in "Interface" {
        name: String,
        /// The `type` column.
        kind as "type": String,
        options: Map,
        other_config: Map,
        external_ids: Map,
        /// Unset until ovs-vswitchd has tried to open the device, and -1 if it could not.
        ofport: Option<i64>,
        error: Option<String>,
        /// 0 if there is no such device.
        ifindex: Option<i64>,
        /// `up` or `down`. A change of this or of `mtu` alone is not among [`crate::Changes`].
        link_state: Option<String>,
        mtu: Option<i64>,
        mtu_request: Option<i64>,
        /// The most that the switch takes from the interface, in kilobits a second; 0 is no limit.
        policing_rate as "ingress_policing_rate": i64,
        /// In kilobits.
        policing_burst as "ingress_policing_burst": i64,
    }
}

row! {
    /// How a port shapes what the switch sends by it.
    Qos in "QoS" {
        kind as "type": String,
        queues: BTreeMap<i64, Uuid>,
        other_config: Map,
        external_ids: Map,
    }
}

row! {
    Queue in "Queue" {
        other_config: Map,
        external_ids: Map,
    }
}

row! {
    Controller in "Controller" {
        target: String,
        /// In milliseconds; at least 1000.
        max_backoff: Option<i64>,
        /// In milliseconds; 0 turns probes off.
        inactivity_probe: Option<i64>,
        connection_mode: Option<String>,
        /// Of packet-ins a second, for the whole connection.
        controller_rate_limit: Option<i64>,
        controller_burst_limit: Option<i64>,
    }
}
