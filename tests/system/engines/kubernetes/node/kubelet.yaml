apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: 10.0.0.1
# The API server has no client certificate to show, and the guest no network card.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
clusterDNS: [10.0.0.1]
clusterDomain: cluster.local
resolvConf: ""
runtimeRequestTimeout: 15m
