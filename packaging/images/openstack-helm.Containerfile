# Adds Ferrule to openstack-helm's Neutron image. Build it in the unpacked archive: see installing.md.
# The chart chooses each container's user. Its liveness probe needs the image's Python.
ARG BASE

# Still runs the stock agent. Deploy it to run `ferrule check`, and to roll back.
FROM $BASE AS standby
USER root
COPY bin/ferrule /usr/bin/
# The chart mounts its filters here one by one, which leaves these in sight.
COPY share/ferrule/ferrule.filters share/ferrule/images/ferrule-rollback.filters /etc/neutron/rootwrap.d/
COPY share/ferrule/images/start-stock-agent /usr/libexec/ferrule/
RUN program=$(command -v neutron-openvswitch-agent) \
    && mv "$program" /usr/libexec/ferrule/ \
    && ln -s /usr/libexec/ferrule/start-stock-agent "$program"

# Under the stock agent's name, the binary is `ferrule run`.
FROM standby AS ferrule
RUN ln -sf /usr/bin/ferrule "$(command -v neutron-openvswitch-agent)"
