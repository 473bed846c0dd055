# Stands in for Kubernetes's `pause` image, which holds a pod's namespaces open.
FROM localhost/base
USER 65535
ENTRYPOINT ["sleep", "infinity"]
