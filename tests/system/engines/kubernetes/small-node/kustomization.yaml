# The project's files for a node with one processor. Nothing else differs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../docker/kubernetes]
patches:
  - target: {kind: Deployment|StatefulSet}
    patch: '[{"op": "remove", "path": "/spec/template/spec/containers/0/resources"}]'
