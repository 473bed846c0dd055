apiVersion: apps/v1
kind: StatefulSet
metadata: {name: postgres}
spec:
  serviceName: postgres
  selector: {matchLabels: {app: postgres}}
  template:
    metadata: {labels: {app: postgres}}
    spec:
      automountServiceAccountToken: false
      securityContext:
        {runAsNonRoot: true, runAsUser: 999, fsGroup: 999, fsGroupChangePolicy: OnRootMismatch,
         seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: postgres
          image: postgres:17
          env:
            - {name: POSTGRES_USER, value: mlflow}
            - {name: PGDATA, value: /var/lib/postgresql/data/mlflow}
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: fcbench, key: POSTGRES_PASSWORD}}
          resources: {requests: {cpu: 100m, memory: 256Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: database, mountPath: /var/lib/postgresql/data}]
          readinessProbe: {exec: {command: [pg_isready, --host=127.0.0.1, --username=mlflow]}}
  volumeClaimTemplates:
    - metadata: {name: database}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 5Gi}}}
---
apiVersion: v1
kind: Service
metadata: {name: postgres}
spec: {clusterIP: None, selector: {app: postgres}, ports: [{name: sql, port: 5432}]}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: mlflow}
spec:
  serviceName: mlflow
  selector: {matchLabels: {app: mlflow}}
  template:
    metadata: {labels: {app: mlflow}}
    spec:
      automountServiceAccountToken: false
      # They would set MLFLOW_PORT and others, which MLflow reads as its own options.
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: mlflow
          image: fcbench-harness
          command: [mlflow, server]
          args:
            - --host=0.0.0.0
            - --port=5000
            - --allowed-hosts=mlflow:5000,127.0.0.1:5000,localhost:5000
            - --backend-store-uri=postgresql+psycopg2://mlflow@postgres/mlflow
            - --artifacts-destination=/artifacts
            - --workers=1
          env:
            - {name: MLFLOW_DISABLE_TELEMETRY, value: "true"}
            - {name: MLFLOW_ENABLE_AI_GATEWAY, value: "false"}
            - {name: MLFLOW_MODEL_CATALOG_URI, value: ""}
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            - name: PGPASSWORD
              valueFrom: {secretKeyRef: {name: fcbench, key: POSTGRES_PASSWORD}}
          resources: {requests: {cpu: 250m, memory: 1Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: artifacts, mountPath: /artifacts}]
          startupProbe: {httpGet: {port: 5000, path: /health}, periodSeconds: 5, failureThreshold: 60}
          readinessProbe:
            httpGet:
              port: 5000
              path: /api/2.0/mlflow/experiments/search?max_results=1
              httpHeaders: [{name: Host, value: "mlflow:5000"}]
            timeoutSeconds: 10
          livenessProbe: {httpGet: {port: 5000, path: /health}, periodSeconds: 30, timeoutSeconds: 10}
  volumeClaimTemplates:
    - metadata: {name: artifacts}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Gi}}}
---
apiVersion: v1
kind: Service
metadata: {name: mlflow}
spec: {clusterIP: None, selector: {app: mlflow}, ports: [{name: http, port: 5000}]}
