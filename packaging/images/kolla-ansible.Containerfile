# Adds Ferrule to kolla's neutron-openvswitch-agent image. Build it in the unpacked archive: see installing.md.
ARG BASE

# Still runs the stock agent. Deploy it to run `ferrule check`, and to roll back.
FROM $BASE AS standby
USER root
COPY bin/ferrule /usr/bin/
COPY share/ferrule/ferrule.filters share/ferrule/images/ferrule-rollback.filters /etc/neutron/rootwrap.d/
COPY share/ferrule/images/start-stock-agent /usr/libexec/ferrule/
RUN mv /var/lib/kolla/venv/bin/neutron-openvswitch-agent /usr/libexec/ferrule/ \
    && ln -s /usr/libexec/ferrule/start-stock-agent /var/lib/kolla/venv/bin/neutron-openvswitch-agent
# A new volume for the saved state takes its owner from this folder.
RUN install -d -o neutron -g neutron /var/lib/neutron/kolla \
    && install -d -o neutron -g neutron -m 700 /var/lib/neutron/kolla/ferrule
USER neutron

# Under the stock agent's name, the binary is `ferrule run`.
FROM standby AS ferrule
USER root
RUN ln -sf /usr/bin/ferrule /var/lib/kolla/venv/bin/neutron-openvswitch-agent
USER neutron
