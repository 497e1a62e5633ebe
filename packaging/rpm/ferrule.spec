# Wraps the files that packaging/wrap has laid out under ferrule_root.

# The binary stays the same as in the other packages.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
%global _binary_filedigest_algorithm 8

Name: ferrule
Version: %{ferrule_version}
Release: 1
Summary: Open vSwitch agent for OpenStack Neutron
License: Apache-2.0
Requires: systemd, util-linux
Suggests: ipset, iptables, tcpdump

%description
Takes the place of neutron-openvswitch-agent on a live host, with the same
configuration files. Removing this package brings that agent back.

%install
cp -a %{ferrule_root}/. %{buildroot}

%post
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload
  # An upgrade keeps whichever agent runs.
  if [ "$1" -gt 1 ] && systemctl --quiet is-active ferrule.service; then
    /usr/sbin/ferrule-swap check && exec systemctl try-restart ferrule.service
    echo "WARNING: the old Ferrule still runs. Solve the problems above, and restart ferrule.service." >&2
  fi
fi
[ "$1" -gt 1 ] || echo "Ferrule is installed and has not been started. 'ferrule-swap in' starts it."

%preun
[ "$1" = 0 ] || exit 0
if [ -d /run/systemd/system ]; then
  /usr/sbin/ferrule-swap out --force
else
  systemctl --quiet disable ferrule.service
fi

%postun
[ ! -d /run/systemd/system ] || systemctl daemon-reload

%files
/usr/bin/ferrule
/usr/sbin/ferrule-swap
/usr/libexec/ferrule
/usr/lib/systemd/system/ferrule.service
/usr/lib/systemd/system/ferrule.service.d
/usr/share/ferrule
/usr/share/bash-completion/completions/ferrule
/usr/share/fish/vendor_completions.d/ferrule.fish
/usr/share/zsh/site-functions/_ferrule
%doc /usr/share/man/man1/*
%doc /usr/share/doc/ferrule
