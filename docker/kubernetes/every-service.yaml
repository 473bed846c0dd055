apiVersion: apps/v1
kind: Deployment
metadata: {name: every-service}
spec:
  template:
    metadata: {labels: {tier: service}}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: service
          image: fcbench-services
          ports: [{name: grpc, containerPort: 50051}]
          env:
            - name: FCBENCH_TOKEN
              valueFrom: {secretKeyRef: {name: fcbench, key: FCBENCH_TOKEN}}
          # A replica computes on one core. Its memory depends on the cohort: see `fcbench check`.
          resources: {requests: {cpu: "1", memory: 2Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          startupProbe: {grpc: {port: 50051}, periodSeconds: 2, failureThreshold: 60}
          readinessProbe:
            exec: {command: [python, -m, fcbench_services.rpc.probe, "127.0.0.1:50051"]}
            periodSeconds: 15
            timeoutSeconds: 15
          # Patient, since one large decomposition keeps Python from answering.
          livenessProbe:
            grpc: {port: 50051}
            periodSeconds: 30
            timeoutSeconds: 30
            failureThreshold: 5
