# Needs a Secret named fcbench, with FCBENCH_TOKEN and POSTGRES_PASSWORD. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: fcbench
resources: [services.yaml, tracking.yaml, harness.yaml, network.yaml]
patches:
  - {path: every-service.yaml, target: {kind: Deployment, labelSelector: tier=service}}
# Add `newName` to each: the place that you pushed it to.
images:
  - {name: fcbench-services, newTag: 0.3.0}
  - {name: fcbench-harness, newTag: 0.3.0}
