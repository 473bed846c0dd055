# MLflow has no login, so only the harness may reach it; people use `kubectl port-forward`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: from-harness}
spec:
  podSelector: {matchExpressions: [{key: app, operator: NotIn, values: [postgres]}]}
  ingress: [{from: [{podSelector: {matchLabels: {app: harness}}}]}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: from-mlflow}
spec:
  podSelector: {matchLabels: {app: postgres}}
  ingress: [{from: [{podSelector: {matchLabels: {app: mlflow}}}]}]
