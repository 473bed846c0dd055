# It waits for `kubectl exec`. Its volume holds studies, data and results.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: harness}
spec:
  selector: {matchLabels: {app: harness}}
  serviceName: harness
  template:
    metadata: {labels: {app: harness}}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: harness
          image: fcbench-harness
          command: [sleep, infinity]
          workingDir: /studies
          env:
            - name: FCBENCH_SERVICES
              value: >-
                connectivity:50051, features-static:50051, features-fourier:50051,
                features-graph:50051, features-fuzzy:50051, features-dynamic:50051,
                classification:50051
            - name: FCBENCH_TOKEN
              valueFrom: {secretKeyRef: {name: fcbench, key: FCBENCH_TOKEN}}
            - {name: FCBENCH_CACHE, value: /studies/.cache}
            - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
          resources: {requests: {cpu: "1", memory: 4Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: studies, mountPath: /studies}]
  volumeClaimTemplates:
    - metadata: {name: studies}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 50Gi}}}
