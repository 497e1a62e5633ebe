# The scrape job must be named "ferrule". See docs/monitoring.md.
groups:
  - name: ferrule
    rules:
      - alert: FerruleAbsent
        expr: up{job="ferrule"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer, so no new port is wired there"
      - alert: FerruleLinkDown
        expr: ferrule_link_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} has lost {{ $labels.link }}: see ferrule status"
      - alert: FerrulePortsWaiting
        expr: ferrule_ports{state="waiting"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Ports on {{ $labels.instance }} are not getting wired: see ferrule ports"
      - alert: FerruleSlowWiring
        expr: histogram_quantile(0.9, rate(ferrule_port_wiring_seconds_bucket[30m])) > 5
        for: 35m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the ports on {{ $labels.instance }} take over 5 s to wire"
      - alert: FerruleCallsFailing
        expr: increase(ferrule_rpc_errors_total[10m]) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The server keeps failing {{ $labels.method }} for {{ $labels.instance }}"
      - alert: FerruleRepeatedDrift
        expr: increase(ferrule_repairs_total[30m]) > 10
        labels: {severity: warning}
        annotations:
          summary: "Something keeps changing the switch on {{ $labels.instance }}: see Drift in the agent's log"
      - alert: FerruleRepairsPaused
        expr: ferrule_repairs_paused == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Repairs on {{ $labels.instance }} have been paused for an hour"
      - alert: FerruleNotReady
        expr: ferrule_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} still awaits something: see ferrule status"
      - alert: FerruleRestarting
        expr: changes(process_start_time_seconds{job="ferrule"}[30m]) > 3
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} keeps restarting"
      - alert: FerruleMemoryHigh
        expr: process_resident_memory_bytes{job="ferrule"} > 1e9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} holds over 1 GB"
      - alert: FerrulePortsClosed
        expr: ferrule_closed_ports{reason!~"admin_down|guest_expected|ofport_failed|ofport_pending"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Ports on {{ $labels.instance }} are closed ({{ $labels.reason }}): see ferrule ports"
      - alert: FerruleUplinkDown
        expr: ferrule_uplink_up == 0 and ferrule_uplink_networks > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no working uplink for {{ $labels.uplink }}"
      - alert: FerruleMtuTooSmall
        expr: ferrule_uplink_mtu_bytes < ferrule_uplink_needed_mtu_bytes
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The MTU for {{ $labels.uplink }} on {{ $labels.instance }} is too small for a network's"
      - alert: FerruleTunnelsSilent
        expr: ferrule_silent_tunnels == ferrule_tunnels and ferrule_tunnels > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} sends by all its tunnels, and hears nothing by any: try ferrule diagnose"
      - alert: FerruleConntrackNearlyFull
        expr: ferrule_conntrack_entries / ferrule_conntrack_limit > 0.9
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.table }} conntrack table on {{ $labels.instance }} is nearly full: see ferrule top --by connections"
      - alert: FerruleManyDrops
        expr: rate(ferrule_dropped_packets_total[5m]) > 10000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Filters on {{ $labels.instance }} drop over 10,000 packets a second ({{ $labels.reason }}): see ferrule drops"
      - alert: FerruleForeignFlowsAdded
        expr: ferrule_foreign_flows > min_over_time(ferrule_foreign_flows[1d])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Someone added flows to {{ $labels.bridge }} on {{ $labels.instance }}: see ferrule changes"
